"""The built-in systems and the controls, by name."""

from __future__ import annotations

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mwi.store import Format

if TYPE_CHECKING:
    from mwi.reservoirs.dynamics import Equations, Reservoir

SYSTEMS: dict[str, dict[str, Any]] = tomllib.loads(
    Path(__file__).with_suffix(".toml").read_text(encoding="utf-8")
)
GENE_NETWORKS = tuple(name for name, system in SYSTEMS.items() if "biomodels" in system)
PAPER = (*SYSTEMS, "identity", "mlp")
"""The paper's 17."""

ANNOTATIONS = Format("mwi-network-annotations", version=1, fields={"networks": dict})
ANNOTATIONS_FILE = Path(__file__).with_name("annotations.json")

_PAPER_WIDTH = 256
_RANDOM_HIDDEN = [32]


def controls(system: str, width: int | None = None) -> dict[str, str]:
    """The controls at a system's own width, which a built-in one knows. Lorenz has no clamp."""
    width = width or len(SYSTEMS[system]["mean"])
    clamp = {"clamp": f"clamp-{system}"} if system in GENE_NETWORKS else {}
    return {"identity": f"identity-{width}", **clamp, "random": f"random-{width}"}


WITH_CONTROLS = (*PAPER, *sorted({name for each in SYSTEMS for name in controls(each).values()}))


def built_in(name: str) -> Reservoir | None:
    from mwi.reservoirs.dynamics import Network

    if name.removeprefix("clamp-") in SYSTEMS:
        return _system(name)
    if name in ("identity", "mlp"):
        return Network(
            name, _PAPER_WIDTH, [128, 128] if name == "mlp" else [], trained=name == "mlp"
        )
    if match := re.fullmatch(r"(identity|random)-([1-9]\d{0,2})", name):
        return Network(name, int(match[2]), _RANDOM_HIDDEN * (match[1] == "random"), trained=False)
    return None


def _system(name: str) -> Equations:
    from mwi.reservoirs.dynamics import Equations
    from mwi.reservoirs.equations.mathml import Translator, parse
    from mwi.reservoirs.equations.program import Builder
    from mwi.reservoirs.scales import Scales

    system, clamp_alone = SYSTEMS[name.removeprefix("clamp-")], name not in SYSTEMS
    formulas = dict(line.split(" = ") for line in system["equations"].splitlines())
    species = [target[:-1] for target in formulas if target.endswith("'")]
    build = Builder()
    translate = Translator(build, {"mm": (("x", "K"), parse("x / (K + x)"))})
    known = {sid: build.leaf("state", index) for index, sid in enumerate(species)}
    for target, formula in formulas.items():
        known[target] = translate(parse(formula), known.__getitem__, build.leaf("time"))
    program = build.program([known[sid if clamp_alone else f"{sid}'"] for sid in species])
    scales = Scales.published(
        system["mean"],
        system["deviation"],
        signed=system.get("signed", False),
        pools=() if clamp_alone else system.get("pools", ()),
    )
    found = Equations(name, species, system["initial"], program, scales)
    annotate(found, annotated().get(name, {}))
    return found


@cache
def annotated() -> dict[str, dict[str, Any]]:
    """Each gene network's names and reactions, as its BioModels entry has them."""
    return ANNOTATIONS.read_json(ANNOTATIONS_FILE)["networks"]


def annotate(system: Equations, stored: dict[str, Any]) -> None:
    from mwi.reservoirs.equations.program import Program

    if "gated" in stored:
        gated = Program.from_plain(stored["gated"])
        system.annotate(stored["species_names"], stored["reactions"], gated)
