"""EAP-IG on GPT-2 beside the same scores through TransformerLens's three flags; and an exact sweep.

It also times EAP-IG on Qwen3 and Gemma 3 beside a Llama of the same size, and on SmolLM2-135M.

    python -m benchmarks.edges

Each runs in a fresh process on one thread, so that its peak memory is its own; in MB on Linux.
"""

import multiprocessing
import re
import time
import warnings
from pathlib import Path

import torch

import mwi
from benchmarks.shapes import SHAPES, random_model

PAIRS, LENGTH, STEPS = 8, 15, 5


def metric(logits):
    return logits[:, -1, 1] - logits[:, -1, 8]


def with_flags(model, clean, corrupt):
    """Every head's output and every reader's input is a tensor of its own, as in MIB's code."""
    model.set_use_attn_result(True)
    model.set_use_split_qkv_input(True)
    model.set_use_hook_mlp_in(True)
    model.requires_grad_(False)
    layers = range(model.cfg.n_layers)

    def written(tokens):
        wanted = ("0.hook_resid_pre", "hook_result", "hook_mlp_out")
        with torch.no_grad():
            cache = model.run_with_cache(tokens, names_filter=lambda n: n.endswith(wanted))[1]
        parts = [x for i in layers for x in (cache["result", i], cache["mlp_out", i][:, :, None])]
        return torch.cat([cache["resid_pre", 0][:, :, None], *parts], 2)

    good, bad = written(clean), written(corrupt)
    gaps, heads, readers = good - bad, model.cfg.n_heads, {}
    for i in layers:
        readers |= {f"blocks.{i}.hook_{part}_input": 1 + i * (heads + 1) for part in "qkv"}
        readers[f"blocks.{i}.hook_mlp_in"] = (i + 1) * (heads + 1)
    readers[f"blocks.{layers[-1]}.hook_resid_post"] = gaps.shape[2]
    scores = dict.fromkeys(readers, 0)

    def add(slope, hook):
        slope = slope if slope.ndim == 4 else slope[:, :, None]
        scores[hook.name] += torch.einsum("bpwd,bprd->rw", gaps[:, :, : readers[hook.name]], slope)

    for step in range(STEPS):
        start = torch.lerp(bad[:, :, 0], good[:, :, 0], step / STEPS).requires_grad_()
        with model.hooks(bwd_hooks=[(name, add) for name in readers]):
            metric(model(start, start_at_layer=0)).mean().backward()
    return torch.cat([each.flatten() for each in scores.values()]) / STEPS


def with_mwi(model, clean, corrupt):
    return mwi.patch_edges(model, clean, corrupt, metric, steps=STEPS).by_game.mean(0)


def on_gpt2(score):
    from transformer_lens import HookedTransformer

    torch.set_num_threads(1)
    with warnings.catch_warnings(action="ignore"):
        model = HookedTransformer.from_pretrained("gpt2", device="cpu")
    return measured(score, model, PAIRS)


def on_smollm():
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return measured(with_mwi, mwi.wrap(AutoModelForCausalLM.from_pretrained(name).float()), 32)


def beside_llamas():
    torch.set_num_threads(1)
    for shape in SHAPES:
        own, llama = (
            measured(with_mwi, mwi.wrap(random_model(shape, family)), PAIRS)[1]
            for family in (shape, "llama")
        )
        print(f"{shape}: {own:.1f} CPU s, {own / llama:.2f} times a Llama's", flush=True)


def measured(score, model, n_pairs):
    pair = torch.randint(3, 5000, (2, n_pairs, LENGTH), generator=torch.Generator().manual_seed(0))
    # Loading takes more memory than scoring, so the peak starts afresh.
    Path("/proc/self/clear_refs").write_text("5")
    began = time.process_time()
    scores = score(model, *pair).numpy()
    peak = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]
    return scores, time.process_time() - began, int(peak)


def exact_sweep():
    torch.set_num_threads(1)
    model, world = mwi.load("classic+nomidflip-6x6"), mwi.world("classic+nomidflip-6x6")
    pairs = world.pairs(32, settling=True)
    own = (world.only_in(name, *pairs) for name in ("nomidflip", "classic"))
    measure, began = mwi.logit_difference(model, *own), time.process_time()
    exact = mwi.patch_edges(model, *pairs, measure, method="exact").df["score"]
    print(f"{len(exact):,} exact edges on 32 pairs: {time.process_time() - began:.0f} CPU s")
    for method in ("eap", "eap-ig"):
        estimate = mwi.patch_edges(model, *pairs, measure, method=method).df["score"]
        print(f"{method} correlates {estimate.corr(exact):.3f} with them")


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        found = {score.__name__: pool.apply(on_gpt2, (score,)) for score in (with_mwi, with_flags)}
        _, seconds, peak = pool.apply(on_smollm)
    print(f"SmolLM2-135M, 32 pairs: {seconds:.0f} CPU s  {peak / 1024:.0f} MB")
    for name, (scores, seconds, peak) in found.items():
        ours, our_seconds, _ = found["with_mwi"]
        print(
            f"{name:<11}{seconds:6.1f} CPU s  {seconds / our_seconds:4.1f} times mwi  "
            f"{peak / 1024:.0f} MB  gap {abs(scores - ours).max():.0e}",
            flush=True,
        )
    beside_llamas()
    exact_sweep()
