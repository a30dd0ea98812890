"""An SBML file as equations. sbmlode resolves its semantics; what it cannot is refused by name."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from xml.parsers import expat

import libsbml
from sbmlode import OdeSystem

from mwi import reading
from mwi.reservoirs.dynamics import MAX_SPECIES, Equations
from mwi.reservoirs.equations.mathml import Translator, Tree
from mwi.reservoirs.equations.program import Builder

MAX_BYTES = 20_000_000
_MAX_DEPTH = 300
_DRAWING_PACKAGES = ("layout", "render", "groups", "l3v2extendedmath")


def read(path: Path, *, ignore_events: bool = False) -> Equations:
    try:
        document = _document(_text(path))
        model = document.getModel()
        if ignore_events:
            model.getListOfEvents().clear()
        _refuse(("event", e.getId() or f"number {i}") for i, e in enumerate(model.events, 1))
        lawless = (reaction for reaction in model.reactions if not reaction.isSetKineticLaw())
        _refuse(("reaction without a kinetic law", reaction.getId()) for reaction in lawless)
        system = OdeSystem.from_sbml(document)
        _refuse(system.unsupported)
        name = re.sub(r"(\.xml|\.sbml)?(\.gz)?$", "", path.name, count=1)
        return _equations(name, system, model)
    except RecursionError:
        raise ValueError(f"{path}: a formula nests too deeply, or calls itself") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _refuse(found: Iterable[tuple[str, str]]) -> None:
    named = [f"{construct} ({element})" for construct, element in found]
    if named:
        more = f" and {len(named) - 5} more" if len(named) > 5 else ""
        way_out = "; ignore_events= leaves events out" if named[0].startswith("event") else ""
        raise ValueError(f"not supported: {', '.join(named[:5])}{more}{way_out}")


def _text(path: Path) -> str:
    if (data := reading.contents(path, MAX_BYTES)).startswith(b"PK"):
        raise ValueError("this is a zip or COMBINE archive; unpack it and name the model's file")
    return reading.text(data)


def _document(text: str) -> Any:
    # The declaration may name an encoding that the text no longer has, or follow blank lines.
    text = re.sub(r"\A(\s*)<\?xml[^>]*\?>", r"\1", text)
    _check_xml(text)
    document = libsbml.readSBMLFromString(f'<?xml version="1.0" encoding="UTF-8"?>{text}')
    spaces = document.getNamespaces()
    used = (spaces.getURI(i) for i in range(spaces.getLength() if spaces else 0))
    packages = (re.search(r"sbml/level3/version\d+/(\w+)/version", uri) for uri in used)
    _refuse(("package", m[1]) for m in packages if m and m[1] not in _DRAWING_PACKAGES)
    for error in map(document.getError, range(document.getNumErrors())):
        broken_math = error.getCategory() == libsbml.LIBSBML_CAT_MATHML_CONSISTENCY
        if error.isFatal() or (error.isError() and (broken_math or error.isXML())):
            raise ValueError(f"line {error.getLine()}: {error.getShortMessage()}")
    if document.getModel() is None:
        raise ValueError("this is XML, but it holds no SBML model")
    if document.getModel().getNumSpecies() > 2 * MAX_SPECIES:
        raise ValueError(f"a reservoir has at most {MAX_SPECIES:,} species")
    return document


def _check_xml(text: str) -> None:
    """libsbml would expand entities, and overflow its stack on deep nesting."""
    parser, depth = expat.ParserCreate(), 0

    def nest(step: int) -> None:
        nonlocal depth
        depth += step
        if depth > _MAX_DEPTH:
            raise ValueError(f"line {parser.CurrentLineNumber} nests over {_MAX_DEPTH} deep")

    parser.StartElementHandler = lambda *_: nest(1)
    parser.EndElementHandler = lambda *_: nest(-1)
    parser.EntityDeclHandler = lambda name, *_: _refuse([("XML entity", name)])
    try:
        parser.Parse(text, True)
    except expat.ExpatError as error:
        raise ValueError(f"this is not well-formed XML: {error}") from error


def _equations(name: str, system: Any, model: Any) -> Equations:
    build = Builder()
    functions = {f.symbol.sid: (f.arguments, f.body) for f in system.functions}
    translate = Translator(build, functions)

    def assign(known: dict[str, int], formulas: Iterable[tuple[str, Tree]], time: int) -> None:
        for target, tree in formulas:
            known[target] = evaluate(known, target, tree, time)

    def evaluate(known: Mapping[str, int], target: str, tree: Tree, time: int) -> int:
        try:
            return translate(tree, known.__getitem__, time)
        except KeyError as error:
            raise ValueError(f"in {target}: {error} has no value") from None
        except ValueError as error:
            raise ValueError(f"in {target}: {error}") from None

    zero, time = build.constant(0), build.leaf("time")
    others = (*system.parameters, *system.species_references)
    known = dict.fromkeys((q.symbol.sid for q in system.species), zero)
    for quantity in (*system.compartments, *system.species, *others):
        if quantity.value is not None:
            known[quantity.symbol.sid] = build.constant(quantity.value)
    assign(known, ((a.variable, a.math) for a in system.initial), zero)

    ruled = {ode.variable for ode in system.odes if ode.origin == "rate_rule"}
    free = {q.symbol.sid for q in system.species if not (q.constant or q.boundary)}
    changing = ruled | (free - {rule.variable for rule in system.assignments})
    species = [q.symbol.sid for q in (*system.species, *others) if q.symbol.sid in changing]
    if not species:
        raise ValueError("nothing in the model changes: it has no free species and no rate rule")
    initial: list[Any] = [build.number(known.get(sid, zero)) for sid in species]

    known |= {sid: build.leaf("state", index) for index, sid in enumerate(species)}
    reactions = [reaction.getId() for reaction in model.reactions]

    def gates_of(ids: list[str]) -> dict[str, int]:
        return {sid: build.leaf("state", len(species) + index) for index, sid in enumerate(ids)}

    def rates(gates: Mapping[str, int]) -> list[int]:
        for rule in system.assignments:
            value = evaluate(known, rule.variable, rule.math, time)
            gate = gates.get(rule.variable)
            known[rule.variable] = value if gate is None else build("where", gate, value, zero)
        found = {ode.variable: evaluate(known, ode.variable, ode.rhs, time) for ode in system.odes}
        return [found.get(sid, zero) for sid in species]

    program, sizes = build.program(rates({})), (q.symbol.sid for q in system.compartments)
    _refuse(
        ("compartment that changes its size", sid)
        for sid in sizes
        if sid in ruled or (sid in known and build.number(known[sid]) is None)
    )
    # A reaction that changes no species, as where rate rules do the work, cannot be knocked out.
    used = build.program(rates(gates_of(reactions))).steps
    read = {step[1] - len(species) for step in used if step[0] == "state"}
    reactions = [sid for index, sid in enumerate(reactions) if index in read]
    found = Equations(name, species, initial, program)
    found.annotate(
        [_name(model, sid) for sid in species],
        {sid: _name(model, sid) for sid in reactions},
        build.program([*rates(gates_of(reactions)), *[zero] * len(reactions)]),
    )
    if translate.without_formula and not found(found.initial).isfinite().all():
        _refuse(("function without a formula", each) for each in sorted(translate.without_formula))
    return found


def _name(model: Any, sid: str) -> str:
    element = model.getSpecies(sid) or model.getReaction(sid) or model.getElementBySId(sid)
    name = " ".join(element.getName().split())
    return name.replace("_", " ") if name and name != sid else sid
