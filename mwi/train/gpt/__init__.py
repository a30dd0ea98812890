"""Training a GPT on a world's games."""
