"""The tasks that agents play, and playing them."""
