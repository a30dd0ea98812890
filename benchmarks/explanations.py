"""The figures of docs/explanations.md: python -m benchmarks.explanations [PART...]

The parts are rules, graphs, gpt2 and calibration. Each runs on one thread.
"""

import re
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.tree import DecisionTreeRegressor

import mwi
from mwi import stats
from mwi.hooks.circuits.random_circuits import random_circuit
from mwi.hooks.explanations.conditions import Conditions
from mwi.hooks.explanations.trees import grown
from mwi.scoring.tracks import planted
from mwi.worlds.base import TEST_SEED

LABELS, EVERY = ["board", "flipped", "played"], 8


def rules():
    model, games = mwi.load("classic"), mwi.world("classic").sample(500, TEST_SEED)
    for name, each in {"trained": model, "untrained": mwi.untrained(model)}.items():
        found = mwi.explain_neurons(each, games, LABELS, layer=5)
        r2 = found.df[["r2", "rule_r2"]]
        print(name, "above 0.7:", (r2 > 0.7).sum().tolist(), "median:", r2.median().tolist())
        print(found.stand_ins.round(3))
    holds = Conditions.of(model, games[:400], LABELS).holds[games.mask[:400]]
    acts = mwi.activations(model, games[:400], site="mlp_post", layers=[5])[0][games.mask[:400]]
    began = time.process_time()
    trees = grown(torch.from_numpy(holds), acts, 4, 20)
    ours, inputs, began = time.process_time() - began, holds.astype("f4"), time.process_time()
    peer = DecisionTreeRegressor(max_depth=4, min_samples_leaf=20)
    fits = [peer.fit(inputs, unit).predict(inputs) for unit in acts.T[::EVERY].numpy()]
    theirs = (time.process_time() - began) * EVERY
    errors = [
        ((acts[:, ::EVERY] - fit) ** 2).mean(0) / acts[:, ::EVERY].var(0)
        for fit in (trees(torch.from_numpy(holds))[:, ::EVERY], torch.tensor(np.stack(fits, 1)))
    ]
    print(
        f"mwi {ours:.1f} CPU s; scikit-learn {theirs:.0f}, from every {EVERY}th neuron; "
        f"{theirs / ours:.0f} times; R² within {(errors[0] - errors[1]).abs().max():.0e}"
    )


def graphs():
    model, world = mwi.load("classic"), mwi.world("classic")
    games, rng, tables = world.sample(60, TEST_SEED), np.random.default_rng(0), []
    boards, legal = (games.labels(name)[:, 24] for name in ("board", "legal"))
    for tokens, board, allowed in zip(games.tokens[:, :25], boards, legal, strict=True):
        moves = [world.vocab[token] for token in np.flatnonzero(allowed)]
        empty = [x for x, disc in zip(world.squares, board, strict=True) if not disc]
        against = [square for square in empty if square not in moves]
        options = {"token": str(rng.choice(moves)), "against": against, "top": 1}
        for name, n in {"by score": 0, "as measured": 64}.items():
            graph = mwi.trace(model, tokens[None], measure=n, **options)
            tables.append(graph.ablation.assign(ranked=name))
    for key, rows in pd.concat(tables).groupby(["ranked", "top", "arm"], sort=False):
        draws = np.median(rng.choice(rows["value"], (1000, len(rows))), 1)
        print(*key, f"{rows['value'].median():.2f}", np.percentile(draws, [2.5, 97.5]).round(2))


def gpt2():
    from transformers import AutoModelForCausalLM

    model = mwi.wrap(AutoModelForCausalLM.from_pretrained("gpt2"))
    text = "When Mary and John went to the store, then John gave a drink to"
    n_tokens, began = mwi.prompts(model, text).tokens.numel(), time.process_time()
    print(mwi.trace(model, text, token=" Mary", against=" John"))
    peak = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])
    print(f"{n_tokens} tokens: {time.process_time() - began:.0f} CPU s, {peak / 1024:.0f} MB")


def calibration():
    task, rng = mwi.scoreboard_tasks("circuits")["planted"], np.random.default_rng(0)
    data, graph = (task.clean, task.corrupt, task.metric), mwi.circuit(task.model, [])._graph
    print(mwi.check_circuit(task.model, planted.EDGES, *data))
    passed = []
    for seed in range(200):
        edges = [graph.edges[number] for number in random_circuit(graph, 60, rng)]
        options = {"tests": "sufficiency", "samples": 19, "seed": seed}
        passed.append(mwi.check_circuit(task.model, edges, *data, **options).df["passes"][0])
    print("random circuits that pass:", stats.ratio(np.array(passed), np.ones(1)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in sys.argv[1:] or ["gpt2", "rules", "graphs", "calibration"]:
        globals()[part]()
