"""The study of hidden Markov worlds."""
