"""Dictionaries of features, such as sparse autoencoders, scored against the truth."""
