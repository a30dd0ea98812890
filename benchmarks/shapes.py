"""Hugging Face models with random weights, in the shapes of small real ones cut to 8 layers."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_QWEN = {"hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128, "vocab_size": 151_936}
_QWEN |= {"num_attention_heads": 16, "num_key_value_heads": 8}
_GEMMA = {"hidden_size": 640, "intermediate_size": 2048, "head_dim": 256, "vocab_size": 262_144}
_GEMMA |= {"num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 8}
SHAPES = {"qwen3": _QWEN, "gemma3_text": _GEMMA}
"""Of Qwen3-0.6B and Gemma 3 270M. The window is made shorter than the prompts."""


def random_model(shape, family=None, **changes):
    """With `family`, a model of that family and the same size."""
    options = SHAPES[shape] | {"num_hidden_layers": 8, "tie_word_embeddings": True} | changes
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family or shape, **options)).eval()
