"""Comparing two representations: rotations, similarity and angles."""
