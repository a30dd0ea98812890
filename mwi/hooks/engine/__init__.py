"""A transformer run part by part, so that one part can be given an input of its own."""
