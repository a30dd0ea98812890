"""Methods, scored against a world's true state."""

TRACKS = ("circuits", "variables", "dictionaries", "explanations")
