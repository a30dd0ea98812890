"""Exact sweeps on the shipped model beside TransformerLens's and nnsight's: patching.py [PAIRS].

The games of a pair are unrelated, so no prefix is shared. nnsight is timed if it is installed.
"""

import math
import sys
import time
from importlib.util import find_spec
from itertools import product
from unittest import mock

import torch
from transformer_lens import patching

import mwi
from mwi.hooks.core import fast


def metric(logits):
    return (logits[:, -1, 1] - logits[:, -1, 8]).mean()


def with_lens(model, clean, corrupt, over):
    sweep = (
        patching.get_act_patch_attn_head_out_all_pos
        if over == "head"
        else patching.get_act_patch_resid_pre
    )
    cache = model.run_with_cache(
        clean, names_filter=lambda name: name.endswith(("_z", "_resid_pre"))
    )[1]
    return sweep(model, corrupt, cache, metric)


def with_nnsight(model, clean, corrupt, over):
    from nnsight import NNsight

    # nnsight leaves its own machinery on a module, so it gets a model to itself.
    traced = NNsight(mwi.load("classic"))
    points = [b.attn.hook_z if over == "head" else b.hook_resid_pre for b in traced.blocks]
    sources = []
    with traced.trace(clean):
        for point in points:
            sources.append(point.output)
    values = torch.zeros(len(points), model.cfg.n_heads if over == "head" else clean.shape[1])
    for layer, cell in product(*map(range, values.shape)):
        index = (slice(None),) * (2 if over == "head" else 1) + (cell,)
        with traced.trace(corrupt):
            points[layer].output[index] = sources[layer][index]
            values[layer, cell] = metric(traced.output)
    return values


def with_mwi(model, clean, corrupt, over):
    return mwi.patch(model, clean, corrupt, metric, over=over).values


def untied(run):
    """As on anyone's HookedTransformer, whose weights the compiled kernels do not fit."""
    return mock.patch.object(fast, "WORTH_COMPILING", math.inf)(run)


@torch.no_grad()
def main(n_pairs=8):
    torch.set_num_threads(1)
    model = mwi.load("classic")
    clean, corrupt = mwi.world("classic").sample(2 * n_pairs).tensor().chunk(2)
    arms = {"mwi": with_mwi, "mwi, as untied": untied(with_mwi), "transformer_lens": with_lens}
    if find_spec("nnsight"):
        arms["nnsight"] = with_nnsight
    with_mwi(model, clean[:2], corrupt[:2], "head")  # compiles the kernels, on a first run
    for over in ("head", "resid_pre"):
        found = {}
        for name, sweep in arms.items():
            began = time.process_time()
            found[name] = sweep(model, clean, corrupt, over), time.process_time() - began
            (values, seconds), (ours, our_seconds) = found[name], found["mwi"]
            print(
                f"{over:<10}{values.numel():>4} cells  {name:<17}{seconds:6.1f} CPU s  "
                f"{seconds / our_seconds:4.1f} times mwi  gap {(values - ours).abs().max():.0e}",
                flush=True,
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
