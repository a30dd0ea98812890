"""What lets a tool take gradients of a model that was made in inference mode."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class OrdinaryTensors(TorchFunctionMode):
    """Autograd refuses a tensor that was made in inference mode, such as a metric's answers."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "__get__":
            return func(*args)
        return func(*_ordinary(args), **{key: _ordinary(x) for key, x in (kwargs or {}).items()})


def _ordinary(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_ordinary, value))
    made_in_inference = type(value) in (Tensor, torch.nn.Parameter) and value.is_inference()
    return value.clone() if made_in_inference else value
