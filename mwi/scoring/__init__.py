"""Methods, scored against a world's true state."""
