"""`mwi study`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from mwi.cli.output import Output, check_page
from mwi.store import write_bytes

_OPTIONS = ("model", "n", "layer", "head", "world", "keep", "address")
_OF_A_GRID = ("reservoirs", "tasks", "seeds", "steps", "paper")
_PRINTED = {"reservoirs": ("overall", "biology"), "talk": ("routing", "intended")}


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
