"""Changing activations along a direction, and measuring what follows."""
