"""From which part matters to how it works: rules for neurons, heads, and one prediction's graph."""
