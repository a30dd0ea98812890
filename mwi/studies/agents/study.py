"""Does it matter which system stands inside an agent?"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from mwi import stats
from mwi.models import agent_file
from mwi.models.catalogue import shipped_agents
from mwi.reservoirs.tasks.suite import TASKS
from mwi.results import Panel
from mwi.studies.agents import agreement, genes, properties, returns, runs, tuned


def panels(**grid: Any) -> tuple[list[Panel], dict[str, Any]]:
    """And the settings that describe the grid."""
    records = runs.grid(**grid)
    table = returns.table(records)
    found = [
        *returns.panels(records, table),
        *([] if any(grid.values()) else tuned.panels()),
        *agreement.panels(records),
        *properties.panels(table),
        *genes.panels(records),
        _shipped(),
    ]
    steps = table.groupby("task", sort=False)["steps"].first()
    return found, {
        "reservoirs": table["reservoir"].unique().tolist(),
        "seeds": table["seed"].nunique(),
        "steps": {task: int(n) for task, n in steps.items()},
    }


def _shipped() -> Panel:
    rows = []
    for task in TASKS:
        for name in (name for name, tasks in shipped_agents().items() if task in tasks):
            card = agent_file.read_card(agent_file.locate(name, task))
            row = stats.means(np.array(card["returns"]), {"task": [task]})
            run = {key: card[key] for key in ("reservoir", "seed", "steps")}
            run["agent"] = name
            run["training"] = returns.final_reward(np.array(card["curve"], dtype=float))
            run["sampled"] = np.mean(card.get("sampled_returns", np.nan))
            rows.append(row.assign(**run, random=np.mean(card["random_returns"])))
    columns = [
        "task",
        "agent",
        "reservoir",
        "seed",
        "steps",
        "value",
        "low",
        "high",
        "sampled",
        "training",
        "random",
    ]
    about = (
        "The shipped agents' mean return on held-out episodes, taking the likeliest action, beside "
        "that of sampling an action and that of a random policy."
    )
    return Panel("agents", about, pd.concat(rows, ignore_index=True)[columns])
