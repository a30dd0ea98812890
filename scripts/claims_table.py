"""Rewrite the table in docs/claims.md from the studies stored in data/studies."""

import re
from pathlib import Path

import mwi
from mwi.models.catalogue import DATA
from mwi.studies.othello.claims import verdicts

PAGE = Path(__file__).parents[1] / "docs" / "claims.md"
HEADER = (
    "| Claim | The paper | Model | Our measure | Ours | Thresholds | Verdict |\n"
    + "|---" * 7
    + "|\n"
)


def table() -> str:
    found = verdicts(map(mwi.load_study, sorted(DATA.glob("studies/*/*.json"))))
    return HEADER + "".join(
        f"| {row.claim} | {row.paper} | `{row.model}` | {row.measure} "
        f"| {row.value:.3f} ({row.low:.3f} to {row.high:.3f}) | {row.bars} | **{row.verdict}** |\n"
        for row in found.itertuples()
    )


if __name__ == "__main__":
    text = re.sub(
        r"^\| Claim .*\n(\|.*\n)*", lambda _: table(), PAGE.read_text("utf-8"), flags=re.M
    )
    PAGE.write_text(text, "utf-8")
