"""A small network that marks, on each token of a message, what it says of each quantity.

Sentence embeddings confuse opposites, and cannot tell which word belongs to which thing. The
vectors of single tokens can, so a two-layer GRU reads those. It has three *marks* to give for each
token and quantity: a side, a size, and whether the token is its number. It also says which task the
message describes, if any. `scripts/tagger/train.py` trains it on model-written sentences.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from mwi.dialogue.quantities import SIZES
from mwi.dialogue.words import Span, stems
from mwi.models.catalogue import DATA
from mwi.store import Format

MARKS: dict[str, Sequence[Any]] = {"side": (-1, 1), "size": SIZES, "number": (True,)}
"""The values of each mark. The network's class 0 is no value, and class k is the kth of these."""

FINGERPRINT_TEXT = "the pole leans to the left"

_FORMAT = Format("mwi-talk-tagger", version=1, fields={"quantities": dict, "vocabulary": list})
_WIDTH, _HIDDEN, _N_FEATURES = 160, 96, 3 * 384
_CLASSES = [1 + len(values) for values in MARKS.values()]


class Tagger(nn.Module):
    """It reads the embedding model's tokens or, if it has a `vocabulary`, words on its own."""

    fingerprint: Tensor
    """The embedding of `FINGERPRINT_TEXT` by the model whose tokens it was trained on."""

    def __init__(self, quantities: dict[str, list[str]], vocabulary: Sequence[str] = ()) -> None:
        super().__init__()
        self.quantities, self.vocabulary = quantities, list(vocabulary)
        self._ids = {word: index for index, word in enumerate(vocabulary, 1)}  # 0 is unknown
        self.embed: nn.Module = nn.Linear(_N_FEATURES, _WIDTH)
        if vocabulary:
            self.embed = nn.Sequential(nn.Embedding(len(vocabulary) + 1, 48), nn.Linear(48, _WIDTH))
        self.dropout = nn.Dropout(0.15)
        self.gru = nn.GRU(_WIDTH, _HIDDEN, 2, batch_first=True, dropout=0.15, bidirectional=True)
        d = 2 * _HIDDEN
        # What a word means is shared by all quantities, so that each learns from the others.
        self.meaning = nn.Linear(d + _WIDTH, sum(_CLASSES))
        self.own = nn.ModuleList(nn.Linear(d, len(q) * sum(_CLASSES)) for q in quantities.values())
        self.task = nn.Linear(d, len(quantities) + 1)
        self.register_buffer("fingerprint", torch.zeros(384))

    def forward(
        self, tokens: Float[Tensor, "text pos feature"] | Int[Tensor, "text pos"]
    ) -> Float[Tensor, "text pos d"]:
        """The texts of a batch have the same length."""
        x = self.dropout(self.embed(tokens))
        return torch.cat([self.dropout(self.gru(x)[0]), x], -1)

    def marks(
        self, read: Float[Tensor, "text pos d"], task: str
    ) -> Sequence[Float[Tensor, "text pos quantity value"]]:
        """The logits of each of `MARKS`."""
        own = self.own[[*self.quantities].index(task)](read[..., : 2 * _HIDDEN])
        logits = own.unflatten(-1, (-1, sum(_CLASSES))) + self.meaning(read)[..., None, :]
        return logits.split(_CLASSES, -1)

    def tasks(self, read: Float[Tensor, "text pos d"]) -> Float[Tensor, "text task"]:
        """The logit that the text describes each task, and last that it describes none."""
        return self.task(read[..., : 2 * _HIDDEN].amax(1))

    def words(self, text: str) -> tuple[Int[Tensor, " pos"], list[Span]]:
        """The tokens of a tagger that has a vocabulary, and where in the text they are."""
        found = split(text)
        return torch.tensor([self._ids.get(word, 0) for word, _ in found]), [s for _, s in found]

    def save(self, name: str) -> None:
        tensors = {key: tensor.half() for key, tensor in self.state_dict().items()}
        header = {"quantities": self.quantities, "vocabulary": self.vocabulary}
        _FORMAT.write_tensors(DATA / "talk" / f"{name}.tagger.safetensors", tensors, header)

    @classmethod
    def load(cls, name: str) -> Tagger:
        tensors, header = _FORMAT.read_tensors(DATA / "talk" / f"{name}.tagger.safetensors")
        with torch.random.fork_rng(devices=[]):  # a user's random numbers go on as they would have
            tagger = cls(header["quantities"], header["vocabulary"])
        tagger.load_state_dict(tensors)
        return tagger.eval().requires_grad_(False)


def split(text: str) -> list[tuple[str, Span]]:
    """Stems and signs, with their places. All numbers but small whole ones count as one word."""
    found = [("", (0, 0))]
    for match in re.finditer(r"\d*\.\d+|\d+|[^\W\d_]+(?:'\w+)?|\S", text):
        word = "0.5" if re.fullmatch(r"\d*\.\d+|\d{4,}", match[0]) else match[0]
        found.append((word if word == "0.5" else "".join(stems(word)) or word, match.span()))
    return found
