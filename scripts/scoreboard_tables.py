"""Put the shipped rows into the manual: python scripts/scoreboard_tables.py"""

import re
from pathlib import Path

import mwi
from mwi.scoring import TRACKS
from mwi.store import write_bytes

PAGE = Path(__file__).parents[1] / "docs" / "scoreboard.md"


def table(track: str) -> str:
    rows, lines = mwi.scoreboard(track).df, []
    rows["cell"] = [f"{r.value:.2f} ({r.low:.2f} to {r.high:.2f})" for r in rows.itertuples()]
    if track == "variables":  # the columns are the tasks, and the page of `mwi score` has the rest
        both = rows.pivot(index=["method", "task"], columns="metric", values="value")
        rows = rows.query("metric == 'accuracy'").join(both["harm"], on=["method", "task"])
        rows["cell"] += rows["harm"].map("; {:.2f}".format)
        keys, across = ["method"], "task"
    else:
        keys, across = ["task", "method"] if track == "circuits" else ["method"], "metric"
    columns = rows[across].unique().tolist()
    lines += [[*keys, *columns], ["---"] * (len(keys) + len(columns))]
    for names, own in rows.groupby(keys, sort=False):
        lines.append([*names, *own.set_index(across)["cell"].reindex(columns, fill_value="")])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines).replace("-0.00", "0.00")


text = PAGE.read_text("utf-8")
for track in TRACKS:
    between = rf"(?s)(?<=<!-- {track} -->\n).*?(?=<!-- end -->)"
    text = re.sub(between, f"\n{table(track)}\n", text, count=1)
write_bytes(PAGE, text.encode())
