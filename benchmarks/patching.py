"""Exact head sweeps beside TransformerLens's and nnsight's, on five kinds of model.

    python -m benchmarks.patching [othello] [gpt2] [llama] [qwen3] [gemma3]

The games of a pair are unrelated, so no prefix is shared. nnsight is timed if it is installed.
"""

import sys
import time
import warnings
from importlib.util import find_spec
from itertools import product

import torch
from torch.utils.flop_counter import FlopCounterMode
from transformer_lens import HookedTransformer, patching

import mwi
from benchmarks.shapes import random_model

LLAMA = {
    **{"n_layers": 8, "d_model": 384, "n_heads": 6, "d_head": 64, "n_key_value_heads": 2},
    **{"d_mlp": 1024, "gated_mlp": True, "act_fn": "silu", "normalization_type": "RMS"},
    **{"positional_embedding_type": "rotary", "d_vocab": 32_000, "n_ctx": 128, "seed": 0},
}
MODELS = {
    # A loaded model's weights are dense, so this is as fast as any Othello model of its shape.
    "othello": (lambda: mwi.load("classic"), 8, 60),
    "gpt2": (lambda: HookedTransformer.from_pretrained("gpt2", device="cpu"), 4, 15),
    "llama": (lambda: HookedTransformer({**LLAMA, "device": "cpu"}), 8, 16),
    # The vocabulary is cut as the depth is, so that the logits keep their share of a real pass.
    "qwen3": (lambda: mwi.wrap(random_model("qwen3", vocab_size=151_936 * 8 // 28)), 4, 15),
    "gemma3": (lambda: mwi.wrap(random_model("gemma3_text", vocab_size=262_144 * 8 // 18)), 4, 15),
}
"""What makes each model, and the number and length of its pairs."""


def metric(logits):
    return (logits[:, -1, 1] - logits[:, -1, 8]).mean()


def with_lens(model, clean, corrupt):
    cache = model.run_with_cache(clean, names_filter=lambda name: name.endswith("_z"))[1]
    return patching.get_act_patch_attn_head_out_all_pos(model, corrupt, cache, metric)


def with_nnsight(model, clean, corrupt):
    """It leaves its own machinery on a model, so it goes last."""
    from nnsight import NNsight

    n_heads, hooked = model.cfg.n_heads, isinstance(model, HookedTransformer)
    traced = NNsight(model if hooked else model.module)
    layers = traced.blocks if hooked else traced.model.layers

    def z(layer):
        found = layer.attn.hook_z.output if hooked else layer.self_attn.o_proj.input
        return found.view(*clean.shape, n_heads, -1)

    sources, values = [], torch.zeros(len(layers), n_heads)
    with traced.trace(clean):
        for layer in layers:
            sources.append(z(layer))
    for layer, head in product(*map(range, values.shape)):
        with traced.trace(corrupt):
            z(layers[layer])[:, :, head] = sources[layer][:, :, head]
            values[layer, head] = metric(traced.output if hooked else traced.output.logits)
    return values


def profile(model, clean, corrupt, seconds):
    """The sweep's matrix products beside the fewest possible, and their share of its time.

    A patched head needs its own layer's MLP, and all later layers but the last, at every position.
    Each game is also run once.
    """
    cfg, n = model.cfg, model.cfg.n_layers - 1
    mlp = 2 * cfg.d_model * cfg.d_mlp
    layer = mlp + 4 * cfg.d_model**2
    per_token = cfg.n_heads * (n * mlp + n * (n - 1) // 2 * layer) + 2 * cfg.n_layers * layer
    with FlopCounterMode(display=False) as counter:
        with_mwi(model, clean, corrupt)
    done, (a, b) = counter.get_total_flops(), torch.ones(2, 1024, 1024)
    began = time.process_time()
    for _ in range(50):
        a @ b
    busy = done / (100 * 1024**3) * (time.process_time() - began) / seconds
    print(
        f"the least arithmetic is {2 * per_token * clean.numel() / done:.0%} of mwi's, which at "
        f"the speed of a large product would take {busy:.0%} of its time"
    )


def with_mwi(model, clean, corrupt):
    return mwi.patch(model, clean, corrupt, metric).values


@torch.no_grad()
def main(*names):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", DeprecationWarning)
    arms = {"mwi": with_mwi, "transformer_lens": with_lens}
    if find_spec("nnsight"):
        arms["nnsight"] = with_nnsight
    for name in names or MODELS:
        make, n_pairs, n_pos = MODELS[name]
        model, rng, found = make(), torch.Generator().manual_seed(0), {}
        clean, corrupt = torch.randint(1, 65, (2, n_pairs, n_pos), generator=rng)
        mwi.patch(model, clean, corrupt, metric, heads=[(0, 0)])  # imports, and warms the allocator
        for arm, sweep in arms.items():
            if arm == "transformer_lens" and not isinstance(model, HookedTransformer):
                continue
            began = time.process_time()
            found[arm] = sweep(model, clean, corrupt), time.process_time() - began
            (values, seconds), (ours, our_seconds) = found[arm], found["mwi"]
            print(
                f"{name:<9}{values.numel():>4} heads  {arm:<17}{seconds:6.1f} CPU s  "
                f"{seconds / our_seconds:4.1f} times mwi  gap {(values - ours).abs().max():.0e}",
                flush=True,
            )
            if (name, arm) == ("othello", "mwi"):
                profile(model, clean, corrupt, seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
