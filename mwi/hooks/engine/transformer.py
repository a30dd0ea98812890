from typing import Any

from mwi.hooks.access.designs import required_design
from mwi.hooks.engine.fused import FastForward


def transformer_of(model: Any, purpose: str) -> FastForward:
    return FastForward(required_design(model, purpose))
