"""The studies by name, apart from their code so that `mwi --help` imports nothing heavy."""

from __future__ import annotations

from typing import NamedTuple


class Entry(NamedTuple):
    function: str
    """In the package `othello`, or for that study in `poker`."""
    title: str
    models: tuple[str, ...]
    """The shipped models that it is about. The first is the default."""


_TWO_RULES = ("classic+nomidflip-6x6", "classic+nomidflip")
_MIXED = (*_TWO_RULES, "classic+delflank", "classic+iago")
_ALL = (*_MIXED, "classic", "nomidflip", "delflank", "iago")

STUDIES = {
    "quality": Entry("quality.quality", "How well are the games predicted?", _ALL),
    "boards": Entry("boards.boards", "Is each variant's board held linearly?", _ALL),
    "geometry": Entry("geometry.geometry", "How alike are two variants' probes?", _MIXED),
    "cross-probes": Entry(
        "cross_probes.cross_probes", "Does one variant's probe edit the other's board?", _MIXED
    ),
    "iago": Entry("iago.iago", "Does one rotation turn Classic into Iago?", ("classic+iago",)),
    "ambiguity": Entry(
        "ambiguity.ambiguity", "What is held while two variants are possible?", _TWO_RULES
    ),
    "prior": Entry("ambiguity.prior", "Does the model's prior follow Bayes?", _TWO_RULES),
    "conflict": Entry(
        "conflict.conflict", "Is there one board and a conflict feature?", _TWO_RULES
    ),
    "routing": Entry("routing.routing", "Which head routes the rules?", _TWO_RULES),
    "commitment": Entry(
        "commitment.commitment",
        "Does the model commit early, and can it be brought back?",
        ("classic+delflank",),
    ),
    "poker": Entry("study.panels", "Are there beliefs about unseen cards?", ("holdem",)),
}

OF_AGENTS = {
    "reservoirs": "Does it matter which system stands inside an agent?",
    "talk": "Is a message understood, and answered with the move that it asks for?",
}

SUITES = ("metaothello", "beyond")
