"""Probes: reading a label from activations, and scoring that reading."""
