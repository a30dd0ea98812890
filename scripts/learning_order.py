"""In what order do the board, the game's identity and the routing head appear in training?

mwi train classic+nomidflip-6x6 --preset identity --steps 12000 --keep 20 --half --out RUN
python scripts/learning_order.py RUN [FILE]

That preset starts on prefixes of 12 moves and lengthens them. Later moves would seem to be learnt
late for that reason alone, so everything here is measured within the first 12. Probes and
directions are fitted on one set of prefixes, layers, heads and strengths are chosen on a second,
and every figure is of a third. No prefix is in two of them.
"""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

import mwi
from mwi import inputs, results, stats
from mwi.hooks.core.controls import as_untrained
from mwi.inputs import splits
from mwi.results import Panel
from mwi.studies.context import means
from mwi.studies.findings import Study
from mwi.studies.othello import routing
from mwi.studies.othello.context import OthelloContext, implied_belief
from mwi.worlds.base import FIT_SEED, TEST_SEED, TUNE_SEED
from mwi.worlds.othello.ambiguous_prefixes import AmbiguousPrefixes, ambiguous_prefixes

WORLD, MOVES, N = mwi.world("classic+nomidflip-6x6"), 12, 200
SEEDS = (FIT_SEED, TUNE_SEED, TEST_SEED)
MEASURES = {
    "board": "the share of occupied squares that a linear probe reads right at move 12",
    "identity, read": "how often a linear probe names the variant, two moves after it was settled",
    "identity, used": "the gap in the output's implied belief between games settled either way",
    "routing": "the steering range of the best head, on prefixes that are still open",
}


def thirds(games: mwi.Episodes) -> dict[int, np.ndarray]:
    """The rows of different games, half of them to fit on."""
    rows = np.random.default_rng(0).permutation(np.unique(splits.copies(games), True)[1])
    parts = np.split(rows, [len(rows) // 2, 3 * len(rows) // 4])
    return dict(zip(SEEDS, parts, strict=True))


GAMES = inputs.cut(WORLD.sample(2400, TEST_SEED), MOVES)
GAME_ROWS = thirds(GAMES)
OPEN = ambiguous_prefixes(WORLD, 5000, range(6, MOVES - 2), TEST_SEED)
OPEN_ROWS = thirds(OPEN.games)


@dataclass(frozen=True, eq=False)
class Early(OthelloContext):
    def ambiguous_prefixes(self, seed: int, lengths: Any = None, n: Any = None) -> Any:
        return OPEN[np.sort(OPEN_ROWS[seed][: n or self.n])]


TRIPLETS = {
    seed: routing._triplets(Early(None, None, WORLD, n), seed)
    for seed, n in zip(SEEDS, (10 * N, 2 * N, 2 * N), strict=True)
}


def at_the_end(model: Any, prefixes: AmbiguousPrefixes, site: str) -> torch.Tensor:
    return mwi.activations(model, prefixes.games, site=site)[:, prefixes.games.last()]


def board(model: Any) -> np.ndarray:
    probe = mwi.train_probe(model, GAMES[GAME_ROWS[FIT_SEED]], "board")

    def right(seed: int) -> np.ndarray:
        truth = (games := GAMES[GAME_ROWS[seed][:N]]).labels("board")[:, -1]
        hits = (probe.predict(model, games)[:, :, -1] == truth) & (truth > 0)
        return hits.sum(2) / (truth > 0).sum(1)

    return right(TEST_SEED)[right(TUNE_SEED).mean(1).argmax()]


def identity_read(model: Any) -> np.ndarray:
    acts = {s: [at_the_end(model, x, "resid_mid") for x in TRIPLETS[s][:2]] for s in SEEDS}
    labels = np.repeat([0, 1], acts[FIT_SEED][0].shape[1])
    probe = mwi.fit_probe(torch.cat(acts[FIT_SEED], 1), labels, l2=len(labels))

    def right(seed: int) -> np.ndarray:
        return np.mean([probe.decode(x).numpy() == i for i, x in enumerate(acts[seed])], axis=0)

    return right(TEST_SEED)[right(TUNE_SEED).mean(1).argmax()]


def identity_used(model: Any) -> np.ndarray:
    context, pair = Early(None, model, WORLD, N), TRIPLETS[TEST_SEED][:2]
    pair = [each[pair[0].disputed & pair[1].disputed] for each in pair]
    classic, other = (implied_belief(each, context.logits(each)) for each in pair)
    return other - classic


def steering_ranges(model: Any) -> tuple[dict[str, torch.Tensor], str]:
    context = Early(None, model, WORLD, N)
    classic, other = (at_the_end(model, x, "z").mean(1) for x in TRIPLETS[FIT_SEED][:2])
    moved = routing._patched(context, [x[::4] for x in TRIPLETS[TUNE_SEED]], "head")
    heads = [(int(row.layer), int(row.head)) for row in moved.nlargest(4, "value").itertuples()]
    layer, head, strength = routing._widest(context, heads, other - classic)

    direction, prefixes = (other - classic)[layer, head], context.ambiguous_prefixes(TEST_SEED)
    noise = torch.randn(8, len(direction), generator=torch.Generator().manual_seed(0))

    def span(vector: torch.Tensor) -> torch.Tensor:
        down, up = (
            routing._steered(context, prefixes, layer, head, s * vector)[0]
            for s in (-strength, strength)
        )
        return up - down

    # A random direction has no sign of its own, so each is given the one that favours it.
    spans = [span(each * direction.norm() / each.norm()) for each in noise]
    control = torch.stack([each * each.mean().sign() for each in spans]).mean(0)
    return {"model": span(direction), "random directions": control}, f"{layer}.{head}"


@torch.no_grad()
def analyse(model: Any) -> pd.DataFrame:
    ranges, head = steering_ranges(model)
    tables = {"routing": means(ranges).assign(head=head)}
    for name, measure in zip(MEASURES, (board, identity_read, identity_used), strict=False):
        if name not in CONTROLS:  # the same untrained model serves every step
            with as_untrained(model, 0) as blank:
                CONTROLS[name] = measure(blank)
        tables[name] = means({"model": measure(model), "untrained model": CONTROLS[name]})
    return stats.stack(tables, "measure")


def first_steps(table: pd.DataFrame) -> pd.DataFrame:
    """The kept steps between which each measure passes a share of its final lead on its control."""
    rows = []
    for name in MEASURES:
        own = table[table["measure"] == name]
        model, control = (
            own[(own["arm"] == "model") == x].set_index("step") for x in (True, False)
        )
        lead = model["value"] - control["value"]
        for share in (0.1, 0.5, 0.9):
            below = lead.index[lead < share * lead.iloc[-1]]
            low = below.max() if len(below) else 0
            high = lead.index[lead.index > low].min()
            rows.append({"measure": name, "share": share, "after step": low, "by step": high})
    return pd.DataFrame(rows)


CONTROLS: dict[str, np.ndarray] = {}

if __name__ == "__main__":
    run, out = [*sys.argv[1:], "data/training/learning-order.json"][:2]
    table, card = mwi.over_training(run, analyse).df, mwi.load(run).card
    panels = [
        results.curves(
            name,
            f"By step, {about}.",
            table[table["measure"] == name].drop(columns="measure").dropna(axis=1, how="all"),
            x="step",
            by="arm",
            y=name,
        )
        for name, about in MEASURES.items()
    ]
    panels.append(Panel("order", str(first_steps.__doc__), first_steps(table)))
    settings = {key: card[key] for key in ("world", "command", "fingerprint")}
    study = Study("learning-order", __doc__.partition("\n")[0], settings, panels)
    study.save(out)
    for name, rows in study.tables.items():
        print(f"{name}\n{rows.to_string(index=False, float_format='{:.3f}'.format)}")
