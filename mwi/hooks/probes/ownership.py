"""Whether a probe was fitted on the model at hand. On another model it reads plausible nonsense.

Equal weights settle it. Where they differ, the model may still be the same one in another precision
or under other names, so its activations on a few fixed tokens are compared with the probe's
*witness*, which is what they were in fitting.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from mwi import inputs
from mwi.hooks.access import sites
from mwi.hooks.access.hooking import without_hooks
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.core import capture
from mwi.models import catalogue, loading

_TOKENS = 4
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.1


def witness(model: Hookable, points: Sequence[Point]) -> Float[Tensor, "layer d"] | None:
    """None for a model that takes no such tokens."""
    if not (n_tokens := inputs.vocab_size(model)):
        return None
    tokens = torch.arange(1, 1 + min(_TOKENS, inputs.size(model, "n_ctx") or _TOKENS)) % n_tokens
    try:
        with without_hooks(inputs.modules(model)):
            seen = capture.record(model, tokens[None].to(inputs.device(model)), points, whole=False)
    except (RuntimeError, ValueError):  # a module of the user's may take inputs of one length
        return None
    return torch.stack([acts[0, -1].flatten().cpu() for acts in seen])


def is_own(model: Hookable, site: str, fingerprint: str, then: Tensor | None) -> bool:
    if sites.fingerprint(model) == fingerprint:
        return True
    if then is None and (name := catalogue.name_of(fingerprint)):
        shipped = loading.load(name)
        then = witness(shipped, sites.resolve(shipped, site))
    if then is None or (now := witness(model, sites.resolve(model, site))) is None:
        return False
    tolerance = _HALF_TOLERANCE if min(then.itemsize, now.itemsize) < 4 else _TOLERANCE
    then, now = then.float(), now.float()
    return then.shape == now.shape and bool(
        ((now - then).norm(dim=1) <= tolerance * then.norm(dim=1)).all()
    )
