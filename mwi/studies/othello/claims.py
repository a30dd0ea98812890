"""The paper's claims, each with the rule that turns one of our figures into a verdict.

The paper is MetaOthello (Chawla, Hall and Lovato, arXiv 2602.23164). Its figures are as summaries
of it and its repository's plots give them, and count layers from 1. The thresholds were set before
any study was run, and stay as they are whatever a model scores.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd

from mwi.studies.findings import Study


@dataclass(frozen=True)
class Claim:
    text: str
    paper: str
    study: str
    pair: str
    """The variants of the model that it is about."""
    table: str
    rows: str | None
    """A query. Of several rows, the weakest counts; with none, the table's first."""
    measure: str
    replicates: float
    partly: float
    """The low end of our interval has to reach one of these two."""


_NMF, _DF, _IAGO = "classic+nomidflip", "classic+delflank", "classic+iago"
_ALPHA, _SQUARES = "metric == 'alpha' and games != 'untrained model'", "metric == 'per square'"
_CROSS, _UNKNOWN = "arm == 'cross probe'", "not known to us"

CLAIMS = [
    *(
        Claim(
            "A mixture is learnt well",
            "within 0.01 alpha of a pure model",
            "quality",
            pair,
            "overall",
            _ALPHA,
            "alpha, weaker variant",
            0.97,
            0.9,
        )
        for pair in (_NMF, _DF, _IAGO)
    ),
    *(
        Claim(
            "Each variant's board is linear",
            "above 97% of squares",
            "boards",
            pair,
            "best",
            _SQUARES,
            "squares right, weaker variant",
            0.97,
            0.9,
        )
        for pair in (_NMF, _DF, _IAGO)
    ),
    *(
        Claim(
            "The probes agree up to a rotation",
            "cosine 0.98; shuffled 0.68",
            "geometry",
            pair,
            "similarity",
            "arm == 'aligned'",
            "cosine, weakest layer",
            0.95,
            0.9,
        )
        for pair in (_NMF, _IAGO)
    ),
    *(
        Claim(
            "One variant's probe edits the other's board",
            "error 1.3 to 2.1 falls to 0.2 or 0.3",
            "cross-probes",
            pair,
            "removed",
            _CROSS,
            "error removed, weaker variant",
            0.75,
            0.4,
        )
        for pair in (_NMF, _DF)
    ),
    Claim(
        "One rotation turns Classic into Iago",
        "alpha 0.95 to 0.99, but for the last layer",
        "iago",
        _IAGO,
        "early layers",
        None,
        "alpha, mean of all layers but the last",
        0.9,
        0.5,
    ),
    Claim(
        "Both boards are held at once",
        "0.99 at move 10, 0.58 at move 50",
        "ambiguity",
        _NMF,
        "both boards, best",
        "arm == 'both right'",
        "differing squares that both probes read right",
        0.6,
        0.3,
    ),
    Claim(
        "A probe tracks the exact posterior",
        "fidelity 0.86 to 0.90 late in a game",
        "ambiguity",
        _NMF,
        "identity, best",
        "arm != 'untrained model'",
        "R², second half",
        0.5,
        0.1,
    ),
    Claim(
        "Belief collapses at the settling move",
        _UNKNOWN,
        "ambiguity",
        _NMF,
        "collapse gap",
        None,
        "gap in implied belief",
        0.7,
        0.2,
    ),
    Claim(
        "A conflict feature marks where boards differ",
        _UNKNOWN,
        "conflict",
        _NMF,
        "best",
        "arm == 'probe'",
        "AUC",
        0.9,
        0.75,
    ),
    Claim(
        "One head routes the rules",
        "layer 5, head 5",
        "routing",
        _NMF,
        "span",
        None,
        "steering range",
        0.7,
        0.3,
    ),
    Claim(
        "The model commits early to Classic",
        "it does",
        "commitment",
        _DF,
        "committed",
        "arm == 'model'",
        "implied P(classic) from move 5",
        0.9,
        0.7,
    ),
    Claim(
        "Steering recovers DelFlank",
        "0.8 to 0.9 at moves 3 to 5, 0.58 at 20",
        "commitment",
        _DF,
        "best",
        "arm == 'steered'",
        "alpha gap closed",
        0.6,
        0.3,
    ),
]

_CONTROLS = {
    ("quality", "overall"): ("overall", "metric == 'alpha' and games == 'untrained model'"),
    ("boards", "best"): ("accuracy", "probe == 'untrained model, classic'"),
    ("geometry", "similarity"): ("similarity", "arm == 'random rows, aligned'"),
    ("cross-probes", "removed"): ("removed", "arm == 'random direction'"),
    ("iago", "early layers"): ("best", "arm == 'random rotation'"),
    ("ambiguity", "identity, best"): ("identity, best", "arm == 'untrained model'"),
    ("conflict", "best"): ("best", "arm == 'untrained model'"),
    ("routing", "span"): ("span", "arm == 'random direction'"),
    ("commitment", "committed"): ("committed", "arm == 'exact posterior'"),
    ("commitment", "best"): ("best", "arm == 'random direction'"),
}
"""For a claim's study and table, its control's table and rows, of which the highest is shown."""
_CAVEATS = {
    ("geometry", "similarity"): "Unrelated rows come near this after a rotation too.",
    ("iago", "early layers"): "In mwi's own model both token maps have one symmetry prior.",
    ("ambiguity", "identity, best"): "The paper reads resid_post; we take the best site.",
    ("conflict", "best"): "That it can be read does not show that the model uses it.",
    ("routing", "span"): "The head need not be alone; its section has the next best.",
    ("commitment", "committed"): "This is no flaw where the exact posterior commits as early.",
    ("commitment", "best"): "A random direction can close much of the gap too.",
}


def verdicts(studies: Iterable[Study]) -> pd.DataFrame:
    """A row for each claim and each model that was studied for it."""
    rows, studies = [], list(studies)
    for claim in CLAIMS:
        for section, study in enumerate(studies, start=1):
            if (study.name, study.settings.get("variants")) != (claim.study, claim.pair):
                continue
            table = study.tables[claim.table]
            ours = (
                table.query(claim.rows).sort_values("low").iloc[0] if claim.rows else table.iloc[0]
            )
            rows.append(
                {
                    "claim": claim.text,
                    "paper": claim.paper,
                    "model": study.settings["model"],
                    "measure": claim.measure,
                    **ours[["value", "low", "high"]].astype(float),
                    "bars": f"{claim.replicates}, {claim.partly}",
                    "verdict": _verdict(claim, ours["low"]),
                    "where": _where(ours),
                    "control": _control(claim, study),
                    "caveat": _CAVEATS.get((claim.study, claim.table), ""),
                    "section": section,
                }
            )
    return pd.DataFrame(rows)


def _where(row: pd.Series) -> str:
    """Our own layer, head or site, counted from 0."""
    arm = str(row.get("arm", ""))
    named = [arm] if arm.startswith(("layer", "resid")) else []
    return ", ".join([*([f"layer {row['layer']}"] if "layer" in row else []), *named])


def _control(claim: Claim, study: Study) -> str:
    table, rows = _CONTROLS.get((claim.study, claim.table), ("", ""))
    if table not in study.tables or not len(found := study.tables[table].query(rows)):
        return "none"
    name = rows.split("'")[-2]
    return f"{name}: {found['value'].max():z.2f}"


def _verdict(claim: Claim, low: float) -> str:
    if low >= claim.replicates:
        return "found here" if claim.paper == _UNKNOWN else "replicates"
    return "partly" if low >= claim.partly else "not at this size"
