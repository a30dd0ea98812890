"""Which species does an agent need?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from mwi import stats
from mwi.reservoirs import networks
from mwi.results import Panel
from mwi.studies.agents.records import HOLDS, Record


def panels(records: Sequence[Record]) -> Iterator[Panel]:
    groups: dict[tuple[str, str], list[Record]] = {}
    for record in records:
        if record.species:
            groups.setdefault((record.task, record.reservoir), []).append(record)
    if not groups:
        return
    losses, weights = [], []
    for (task, name), runs in groups.items():
        place, species = {"task": task, "reservoir": name}, runs[0].species
        lost = np.array([run.arrays["lost"] for run in runs])
        names = runs[0].names or networks.annotated().get(name, {}).get("species_names", [])
        names = names if len(names) == len(species) else species
        table = stats.means(lost, {"hold": HOLDS, "species": species})
        losses.append(table.assign(**place, name=names * len(HOLDS)))
        encoder, decoder = (n / n.sum() for n in np.mean([run.arrays["norms"] for run in runs], 0))
        shares = {
            "species": species,
            "name": names,
            "value": decoder,
            "low": np.nan,
            "high": np.nan,
        }
        alone = (decoder > np.median(decoder)) & (encoder < np.median(encoder))
        gini = np.abs(decoder[:, None] - decoder).sum() / (2 * len(decoder))
        extras = {"encoder": encoder, "action_only": alone, "gini": gini}
        weights.append(pd.DataFrame(place | shares | extras))

    columns = ["task", "reservoir", "species", "name", "hold", "value", "low", "high"]
    yield Panel(
        "knock-outs",
        "The return lost, on the same episodes, when a species is held at 0, or its input or its "
        "rate at the mean; seeds are resampled. Zero may lie far outside what an agent has seen, "
        "so the means are the fairer measure of what a species carries.",
        pd.concat(losses, ignore_index=True)[columns],
    )
    yield Panel(
        "weights",
        "The paper's importance: each species' share of the decoder's norms, and of the encoder's, "
        "with the Gini coefficient of the former. The normalisation cancels an encoder row's norm, "
        "and a species that does nothing still has weights.",
        pd.concat(weights, ignore_index=True),
    )
