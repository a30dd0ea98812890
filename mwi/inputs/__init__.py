"""The one way from what a user passes to the batches that a model is run on.

`prompts` reads any form of input, `positions` says which tokens `pos=` means, `splits` holds games
out, and `batches` runs them. The names here are the small helpers that nearly every tool needs.
"""

from mwi.inputs.episodes import Games, checked, cut, warn
from mwi.inputs.model_info import (
    device,
    modules,
    n_logits,
    size,
    uncompiled,
    usable_device,
    vocab_size,
    without_dropout,
    world_of,
)
from mwi.inputs.progress_bars import progress, row_batches
