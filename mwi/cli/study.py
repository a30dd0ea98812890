"""`mwi study`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from mwi.cli.output import AddFlag, Output, check_page, path, whole_number
from mwi.store import write_bytes
from mwi.studies.names import OF_AGENTS, STUDIES, SUITES

_OPTIONS = ("model", "n", "layer", "head", "world", "keep", "address", "device")
_OF_A_GRID = ("reservoirs", "tasks", "seeds", "steps", "paper")
_PRINTED = {
    "reservoirs": ("overall", "biology", "tuned biology"),
    "talk": ("routing", "situations", "intended"),
}

ABOUT = "ask a question of a model, in an HTML report"
EXAMPLE = "routing --layer 6 --head 2"


def add_flags(add: AddFlag) -> None:
    names = [*STUDIES, *OF_AGENTS, *SUITES]
    add("name", choices=names, metavar="NAME", help=", ".join(names))
    add("--model", help="a name, a checkpoint, or a file to import (the study's own)")
    add("--world", help="of an imported file")
    add("--device", help="such as cuda (cpu)")
    add("--sample", dest="n", type=whole_number, metavar="N", help="games behind each figure (300)")
    add("--layer", type=int, metavar="N", help="with --head: in routing, steer this head")
    add("--head", type=int, metavar="N", help="counted from 0, as layers are")
    add(
        "--keep",
        type=path,
        metavar="DIR",
        help="for metaothello, beyond and reservoirs: store and reuse results",
    )
    add("--address", help="run those on Ray: local, or a cluster's address")
    several = {"action": "extend", "nargs": "+"}
    add("--reservoir", dest="reservoirs", metavar="NAME", help="or SBML files (all 43)", **several)
    add("--task", dest="tasks", metavar="ID", help="(the four of classic control)", **several)
    add("--seeds", type=whole_number, metavar="N", help="for each reservoir and task (3)")
    add("--steps", type=whole_number, metavar="N", help="of each run (as in the shipped grid)")
    add("--paper", action="store_true", default=None, help="the paper's grid, at its budgets")
    add("--out", type=path, metavar="FILE", help="(NAME.html)")


def run(args: argparse.Namespace) -> Output:
    out = args.out or Path(f"{args.name}.html")
    check_page(out)
    given = (*_OPTIONS, *_OF_A_GRID)
    options = {key: value for key in given if (value := getattr(args, key)) is not None}

    from mwi.studies import suites
    from mwi.studies.html import pages
    from mwi.studies.othello.claims import verdicts

    studies, notes = suites.run(args.name, **options)
    claims = verdicts(studies)
    write_bytes(out, pages.studies(args.name, studies, claims, notes).encode(errors="replace"))
    lines = [
        f"{row.claim} ({row.model}): {row.verdict}. {row.measure}: {row.value:.3f} "
        f"({row.low:.3f} to {row.high:.3f})"
        for row in claims.itertuples()
    ]
    if args.name == "poker":
        summary = studies[0].tables["summary"].query("probe == 'linear'").drop(columns="probe")
        lines += ["Linear probes:", summary.to_string(index=False, float_format="{:.3f}".format)]
    for panel in studies[0]._panels:
        if panel.key in _PRINTED.get(args.name, ()):
            lines += [panel.about, panel.df.to_string(index=False, float_format="{:.3f}".format)]
    found = {
        "studies": [study._plain() for study in studies],
        "claims": json.loads(claims.to_json(orient="records")),
        "notes": notes,
    }
    return {**found, "out": str(out)}, [*lines, *notes, f"Report: {out}"]
