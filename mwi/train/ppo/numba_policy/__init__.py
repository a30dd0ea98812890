"""A policy with its gradients written out, for the CPU. Only `algorithm.py` imports this."""
