"""Do agents with different reservoirs make the same choices?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy.stats import rankdata

from mwi import stats
from mwi.reservoirs import networks
from mwi.results import Panel
from mwi.studies.agents.records import N_STATES, Record

Pairs = Float[np.ndarray, "agent agent"]

_PADDING = 0.1  # the paper's, beside an action of one number
_MOST_DRAWN = 68  # the paper's 17 reservoirs, with 4 seeds


def cosines(
    outputs: Float[np.ndarray, "agent state output"], *, discrete: bool, visited: bool
) -> Pairs:
    """The paper's on first states; or on visited ones, centred over states, a correlation."""
    outputs = outputs - outputs.mean(2, keepdims=True) if discrete else outputs
    if visited:
        outputs = outputs[:, N_STATES:] - outputs[:, N_STATES:].mean(1, keepdims=True)
    else:
        pad = int(outputs.shape[2] == 1)
        outputs = np.pad(
            outputs[:, :N_STATES], [(0, 0), (0, 0), (0, pad)], constant_values=_PADDING
        )
    flat = outputs.reshape(len(outputs), -1)
    units = flat / np.maximum(np.linalg.norm(flat, axis=1, keepdims=True), 1e-30)
    return units @ units.T


def panels(records: Sequence[Record]) -> Iterator[Panel]:
    rows, matrices = [], []
    for task in dict.fromkeys(record.task for record in records):
        agents = [
            r for r in records if r.task == task and (r.species or r.reservoir in networks.PAPER)
        ]
        names, scores = np.array([r.reservoir for r in agents]), np.array([r.score for r in agents])
        if len(set(names)) < 2:
            continue
        outputs, discrete = np.array([r.arrays["outputs"] for r in agents]), agents[0].discrete
        other, good = names[:, None] != names, scores >= np.median(scores)
        # Agents of one seed and one width start from the same weights.
        seeds = np.array([r.seed for r in agents])
        apart = seeds[:, None] != seeds if len(set(seeds)) > 1 else other
        for measure in ("the paper's", "visited states"):
            trained, untrained = (
                cosines(outputs[:, i], discrete=discrete, visited=measure != "the paper's")
                for i in range(2)
            )
            arms = {
                "same reservoir": _mean(trained, ~other & apart),
                "other reservoir": _mean(trained, other & apart),
                "other reservoir, better half": _mean(
                    trained, other & apart & good & good[:, None]
                ),
                "other reservoir, untrained": _mean(untrained, other & apart),
                "rank correlation with return": _with_return(trained, other & apart, scores),
            }
            found = stats.tidy(np.transpose([*arms.values()]), {"pairs": [*arms]})
            rows.append(found.assign(task=task, measure=measure))
            if measure == "the paper's" and len(agents) <= _MOST_DRAWN:
                matrices.append(_matrix(task, agents, trained))
    if rows:
        yield Panel(
            "agreement",
            "The mean cosine between the outputs of two agents of different seeds; agents are "
            "resampled. The paper's measure uses first states, and pads a single output with 0.1, "
            "which alone makes small outputs look alike. The other is a correlation over states "
            "from random play. The last row relates an agent's mean cosine to its return.",
            pd.concat(rows)[["task", "measure", "pairs", "value", "low", "high"]].dropna(
                subset="value"
            ),
        )
    yield from matrices


def _mean(values: Pairs, chosen: Bool[np.ndarray, "agent agent"]) -> Float[np.ndarray, " 3"]:
    def over_pairs(times: np.ndarray) -> np.ndarray:
        return ((times @ (values * chosen)) * times).sum(1) / ((times @ chosen) * times).sum(1)

    return stats.bootstrap(over_pairs, np.eye(len(values)))


def _with_return(
    values: Pairs, chosen: Bool[np.ndarray, "agent agent"], scores: Float[np.ndarray, " agent"]
) -> Float[np.ndarray, " 3"]:
    x, y = rankdata((values * chosen).sum(1) / chosen.sum(1)), rankdata(scores)

    def correlation(sums: np.ndarray) -> np.ndarray:
        a, b, aa, bb, ab = sums.T / len(x)
        return (ab - a * b) / np.sqrt((aa - a * a) * (bb - b * b))

    return stats.bootstrap(correlation, np.stack([x, y, x * x, y * y, x * y], 1))


def _matrix(task: str, agents: Sequence[Record], values: Pairs) -> Panel:
    names = [agent.reservoir for agent in agents]
    order = sorted(range(len(agents)), key=lambda i: (names.index(names[i]), -agents[i].score))
    labels = [f"{names[i]} {agents[i].seed}" for i in order]
    cells = np.stack([values[np.ix_(order, order)], *np.full((2, *values.shape), np.nan)])
    return Panel(
        f"similarity {task}",
        "The paper's cosine for each pair of agents. A reservoir's seeds are sorted by return.",
        stats.tidy(cells.round(4), {"agent": labels, "other": labels}),
        "signed_heatmap",
        {"x": "other", "y": "agent", "centre": 0, "title": "cosine"},
    )
