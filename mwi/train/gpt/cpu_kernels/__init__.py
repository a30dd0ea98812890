"""The tied GPT's blocks, compiled for the CPU. Only the training loop imports this."""
