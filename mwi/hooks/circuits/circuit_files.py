"""A circuit's fields, to and from the JSON of the MIB benchmark (Mueller et al., 2025)."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from mwi import reading
from mwi.hooks.circuits.graph import Graph, node_of
from mwi.store import Format

_FORMAT = Format("mwi-circuit", version=2, fields={"cfg": dict, "edges": dict}, sealed=False)
_MAX_BYTES = 2**28
_KINDS = {bool: "true or false", int: "a whole number, 1 or more", float: "a finite number"}
_KINDS |= {dict: "an object", list: "a list", str: "text"}


class Stored(NamedTuple):
    graph: Graph
    edges: list[str]
    origin: str
    scores: Mapping[str, float]
    peaks: Mapping[str, int]
    worth: Mapping[str, float]
    """What MIB calls the score. mwi's own is stored as `effect`, where it differs."""
    words: Mapping[int, str]


def write(path: Path, circuit: Stored) -> None:
    graph, kept = circuit.graph, set(circuit.edges)
    nodes = {node_of(end) for edge in kept for end in edge.split("->")}

    def entry(edge: str) -> dict[str, Any]:
        worth, effect = circuit.worth.get(edge, 0.0), circuit.scores.get(edge)
        differs = effect != worth and edge in circuit.worth
        return {"score": worth, "in_graph": edge in kept} | ({"effect": effect} if differs else {})

    stored = {
        "cfg": {key: value for key, value in asdict(graph).items() if key != "attn_only" or value},
        "origin": circuit.origin,
        "order": circuit.edges,
        "positions": {edge: circuit.peaks[edge] for edge in circuit.edges if edge in circuit.peaks},
        "tokens": {str(place): word for place, word in circuit.words.items()},
        "nodes": {name: {"in_graph": name in nodes} for name in graph.nodes},
        "edges": {edge: entry(edge) for edge in graph.edges},
    }
    _FORMAT.require_replaceable(path)
    _FORMAT.write_json(path, stored)


def read(path: Path) -> Stored:
    try:
        stored = json.loads(reading.contents(path, _MAX_BYTES))
        ours = isinstance(stored, dict) and "format" in stored
        return _parsed(_FORMAT.read_json(path) if ours else stored, ours)
    except ValueError as error:
        raise ValueError(f"{path} is not a circuit that mwi can read: {error}") from error


def _parsed(stored: Any, ours: bool) -> Stored:
    cfg, edges = (_field(stored, name, dict) for name in ("cfg", "edges"))
    graph = Graph(
        *(_field(cfg, name, int) for name in ("n_layers", "n_heads", "d_model")),
        *(_field(cfg, name, bool, False) for name in ("parallel_attn_mlp", "attn_only")),
    )
    worth, scores, kept = {}, {}, []
    for name, edge in edges.items():
        worth[name] = _field(edge, "score", float, 0.0, f" of {name}")
        if edge.get("effect", 0) is not None:
            scores[name] = _field(edge, "effect", float, worth[name], f" of {name}")
        if _field(edge, "in_graph", bool, False, f" of {name}"):
            kept.append(name)
    if not (kept or ours or any(worth.values())):
        raise ValueError("no edge has a score or is marked in_graph")
    kept = kept if kept or ours else [*edges]
    graph.numbers(kept)
    rank = {str(name): index for index, name in enumerate(_field(stored, "order", list, []))}
    kept.sort(key=lambda name: (rank.get(name, len(rank)), -worth[name]))
    if not any(scores.values()):
        scores, worth = {}, {}
    elif ours and sum(worth[name] for name in kept) < 0 and stored["format_version"] == 1:
        worth = {name: -score for name, score in worth.items()}  # lower was better
    origin = _field(stored, "origin", str, "from a file")
    words = {int(place): str(word) for place, word in _field(stored, "tokens", dict, {}).items()}
    return Stored(graph, kept, origin, scores, _field(stored, "positions", dict, {}), worth, words)


def _field(holder: Any, name: str, kind: type, default: Any = None, where: str = "") -> Any:
    if not isinstance(holder, dict):
        raise ValueError(f"what should hold {name!r}{where} is not an object")
    if (value := holder.get(name)) is None:
        if default is None:
            raise ValueError(f"{name!r}{where} is missing")
        return default
    number = type(value) in (int, float) and math.isfinite(value)
    fits = {float: number, int: number and value >= 1 and value % 1 == 0, bool: value in (0, 1)}
    if not fits.get(kind, isinstance(value, kind)):
        raise ValueError(f"{name!r}{where} is {value!r:.40}; it must be {_KINDS[kind]}")
    return kind(value)
