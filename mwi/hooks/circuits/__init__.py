"""Finding the components that matter: activation patching, ablation and paths."""
