"""The studies by name, apart from their code so that `mwi --help` imports nothing heavy."""

from __future__ import annotations

from typing import NamedTuple


class Entry(NamedTuple):
    function: str
    """As `module:function`, below `mwi.studies`."""
    title: str
    models: tuple[str, ...]
    """The shipped models that it is about, if any. The first is the default."""

    @property
    def context(self) -> str:
        """The class that loads its model and checks its world, named as `function` is."""
        return _CONTEXTS.get(self.function.partition(".")[0], "context:StudyContext")


_CONTEXTS = {"othello": "othello.context:OthelloContext", "poker": "poker.study:PokerContext"}


_TWO_RULES = ("classic+nomidflip-6x6", "classic+nomidflip-v2")
_MIXED = (*_TWO_RULES, "classic+delflank-v2", "classic+iago-v2")
_ALL = (*_MIXED, "classic", "nomidflip", "delflank", "iago")

STUDIES = {
    "quality": Entry("general.quality:quality", "How well are the games predicted?", _ALL),
    "boards": Entry("othello.boards:boards", "Is each variant's board held linearly?", _ALL),
    "geometry": Entry("othello.geometry:geometry", "How alike are two variants' probes?", _MIXED),
    "cross-probes": Entry(
        "othello.cross_probes:cross_probes",
        "Does one variant's probe edit the other's board?",
        _MIXED,
    ),
    "iago": Entry(
        "othello.iago:iago", "Does one rotation turn Classic into Iago?", ("classic+iago-v2",)
    ),
    "ambiguity": Entry(
        "othello.ambiguity:ambiguity", "What is held while two variants are possible?", _TWO_RULES
    ),
    "prior": Entry("othello.ambiguity:prior", "Does the model's prior follow Bayes?", _TWO_RULES),
    "conflict": Entry(
        "othello.conflict:conflict", "Is there one board and a conflict feature?", _TWO_RULES
    ),
    "routing": Entry("othello.routing:routing", "Which head routes the rules?", _TWO_RULES),
    "commitment": Entry(
        "othello.commitment:commitment",
        "Does the model commit early, and can it be brought back?",
        ("classic+delflank-v2",),
    ),
    "labels": Entry(
        "general.labels:labels", "Which of the world's labels does a linear probe read?", ()
    ),
    "belief-geometry": Entry(
        "markov.belief_geometry:belief_geometry",
        "Is the belief about the hidden state held linearly, and is it used?",
        ("mess3", "rrxor"),
    ),
    "poker": Entry("poker.study:panels", "Are there beliefs about unseen cards?", ("holdem",)),
}

OF_AGENTS = {
    "reservoirs": "Does it matter which system stands inside an agent?",
    "talk": "Is a message understood, and answered with the move that it asks for?",
}

SUITES = ("metaothello", "beyond")
