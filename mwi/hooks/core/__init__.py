"""What every tool stands on: sites, hooks, activations, edits, metrics and results."""
