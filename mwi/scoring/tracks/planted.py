"""A transformer whose weights are written out, so that its circuit is known by construction.

It reads a start token, three keys each followed by its value, and one of the keys again, and it
answers with that key's value. Every other head and neuron is a decoy, with random weights. Decoys
read everything, the answer included, and write as strongly as the rest, but only to directions that
none but other decoys read. The stream is then rotated, so that no coordinate gives this away.
"""

from __future__ import annotations

from dataclasses import asdict
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from jaxtyping import Int

from mwi.models import builders
from mwi.models.checkpoint import Checkpoint
from mwi.models.config import Config

EDGES = (
    *("input->a0.h1<v>", "input->m0"),
    *("m0->a1.h0<q>", "a0.h1->a1.h0<k>", "input->a1.h0<v>", "a1.h0->m1"),
    *("m0->a1.h2<q>", "a0.h1->a1.h2<k>", "input->a1.h2<v>", "a1.h2->m1"),
    *("m1->m2", "m1->logits", "m2->logits"),
)
"""Those that carry something that differs between two inputs. Positions do not."""
_N, _LENGTH = 6, 8
_KEYS, _VALUES = slice(1, 1 + _N), slice(1 + _N, 1 + 2 * _N)
_CONFIG = Config(3, 4, 96, 32, 1 + 2 * _N, _LENGTH, "relu2", "RMSPre")
_SIZES = {"constant": 1, "position": _LENGTH} | dict.fromkeys(
    ("key", "value", "previous key", "question", "found", "passed on", "answer"), _N
)
_CONSTANT = 20.0
"""Much the largest part of the stream, so that each norm divides by nearly the same number."""


def inputs(
    n: int, rng: np.random.Generator
) -> tuple[Int[np.ndarray, "n 8"], Int[np.ndarray, " n"]]:
    """Some inputs, and their answers."""
    keys, values = (rng.random((n, _N)).argsort(1)[:, :3] + x.start for x in (_KEYS, _VALUES))
    tokens, asked = np.zeros((n, _LENGTH), np.int64), (np.arange(n), rng.integers(3, size=n))
    tokens[:, 1:-1:2], tokens[:, 2:-1:2], tokens[:, -1] = keys, values, keys[asked]
    return tokens, values[asked]


def model() -> Any:
    cfg, rng = _CONFIG, np.random.RandomState(0)  # whose stream numpy promises never to change
    *named, decoys = np.split(np.eye(cfg.d_model), [*accumulate(_SIZES.values())])
    part, everything = dict(zip(_SIZES, named, strict=True)), np.vstack([*named[1:], decoys])
    w = {name: np.zeros(shape) for name, shape in cfg.shapes().items()}
    for name, weight in w.items():
        if name.endswith(("W_Q", "W_K", "W_V", "W_in")):
            shape = (*weight.shape[:-2], len(everything), weight.shape[-1])
            weight[:] = everything.T @ rng.normal(0, 0.25 if "mlp" in name else 0.5, shape)
        elif name.endswith(("W_O", "W_out")):
            weight[:] = rng.normal(0, 0.04, (*weight.shape[:-1], len(decoys))) @ decoys

    def head(layer: int, index: int, **maps: np.ndarray) -> None:
        for letter, rows in maps.items():
            weight = w[f"blocks.{layer}.attn.W_{letter}"][index]
            weight = weight if letter == "O" else weight.T
            weight[:], weight[: len(rows)] = 0, rows

    def neurons(layer: int, reads: np.ndarray, writes: np.ndarray) -> None:
        w[f"blocks.{layer}.mlp.W_in"][:, :_N], w[f"blocks.{layer}.mlp.W_out"][:_N] = reads.T, writes

    w["embed.W_E"][:] = _CONSTANT * part["constant"]
    w["embed.W_E"][_KEYS] += part["key"]
    w["embed.W_E"][_VALUES] += part["value"]
    w["pos_embed.W_pos"][:] = part["position"]
    sharp, places = 10 * cfg.d_head**0.5, part["position"]
    head(0, 1, Q=sharp * places[1:], K=places[:-1], V=part["key"], O=part["previous key"])
    neurons(0, part["key"], part["question"])
    for index in (0, 2):
        lookup = {"Q": sharp * part["question"], "K": part["previous key"], "V": part["value"]}
        head(1, index, **lookup, O=part["found"] / 2)
    neurons(1, part["found"], part["passed on"] + part["answer"])
    neurons(2, part["passed on"], part["answer"])
    w["unembed.W_U"][:, _VALUES] = 4 * part["answer"].T

    turn = np.linalg.qr(rng.normal(size=(cfg.d_model, cfg.d_model))).Q
    for name, weight in w.items():
        if name.endswith(("W_E", "W_pos", "W_O", "W_out")):
            w[name] = weight @ turn
        elif ".W_" in name:  # what reads the stream makes up for the norm
            w[name] = turn.T @ weight * _CONSTANT / cfg.d_model**0.5
    weights = {name: torch.tensor(weight, dtype=torch.float32) for name, weight in w.items()}
    return builders.built(Checkpoint({"config": asdict(cfg), "tied": False}, cfg, weights), "cpu")
