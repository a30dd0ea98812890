"""How copied code refers to the very objects that were explored, and never to their namesakes."""

from __future__ import annotations

import secrets
import sys
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from mwi import inputs
from mwi.hooks.access import sites
from mwi.hooks.access.hooking import has_hooks

_held: WeakValueDictionary[str, Any] = WeakValueDictionary()


def held(key: str) -> Any:
    """Return an explored object that no variable of the notebook held when code was copied."""
    if key not in _held:
        raise LookupError(
            "this code was copied from an explorer that is no longer running. In place of "
            f"held({key!r}), write the object that was given to mwi.explore"
        )
    return _held[key]


def reference(thing: Any) -> str:
    """Code for this very object: the notebook's variable that now holds it, or else `held`."""
    for name, value in [*vars(sys.modules["__main__"]).items()]:
        # IPython's `_` and copied code's own variables are soon given other values.
        if value is thing and not name.startswith(("_", "explored_")):
            return name
    key = next((key for key, value in _held.items() if value is thing), secrets.token_hex(4))
    _held[key] = thing
    return f"{__name__}.held({key!r})"


def script(lines: Sequence[str]) -> str:
    """These lines, below the imports that they need."""
    body = "\n".join(lines)
    imports = ["import torch", ""] if "torch." in body else []
    imports += ["import mwi", *([f"import {__name__}"] if __name__ in body else [])]
    return "\n".join([*imports, "", body])


def loads_again(model: Any, load: Callable[[], Any], example: Tensor) -> bool:
    """Whether `load` gives this model as it is now, in its weights and in what it computes."""
    if has_hooks(model) or inputs.device(model).type != "cpu":
        return False
    try:
        fresh = load()
    except (OSError, ValueError):  # the file has gone, or has been replaced
        return False
    if sites.fingerprint(fresh) != sites.fingerprint(model):
        return False
    with torch.no_grad():
        return torch.allclose(fresh(example).double(), model(example).double(), atol=1e-3)
