"""Text as vectors: by a small local model, or by its words alone."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mwi.dialogue.words import Span, stems
from mwi.viz.progress import for_downloads

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS = (0, 3, 6)
"""The first layer tells a word from its opposite, and the later ones know its context."""

_FILES = ["config.json", "model.safetensors", "tokenizer.json"]
_EMPTY_WORDS = """a an the i me my you your we us it its is am are was be to of and or in on at for
with as so that this do can will what how please let lets have has from by if about"""


class Embedder(Protocol):
    name: str
    threshold: float
    """The least similarity that counts as a fit. `scripts/tune_routing.py` chose it."""

    def __call__(self, sentences: Sequence[str], /) -> Float[np.ndarray, "sentence d"]: ...


class MiniLM:
    """Downloaded once, 90 MB. `MWI_EMBEDDING_MODEL` names a folder that holds it instead."""

    name, threshold = "embedding", 0.35

    def __init__(self) -> None:
        folder = Path(os.environ.get("MWI_EMBEDDING_MODEL") or _download())
        if missing := [file for file in _FILES if not (folder / file).is_file()]:
            raise FileNotFoundError(f"{folder} has no {missing[0]}")
        from transformers import AutoModel, AutoTokenizer
        from transformers.utils import logging

        shown = logging.is_progress_bar_enabled()
        logging.disable_progress_bar()  # it would come between a question and its reply
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder)
            self._model = AutoModel.from_pretrained(folder).eval()
        finally:
            if shown:
                logging.enable_progress_bar()
        self._run = lru_cache(2)(self._layers)  # a turn routes and reads one message many times

    def __call__(self, sentences: Sequence[str]) -> Float[np.ndarray, "sentence d"]:
        """A unit vector for each sentence: the mean over its tokens."""
        layers, mask, _ = self._run(*sentences)
        return F.normalize((layers[-1] * mask[..., None]).sum(1), dim=1).numpy()

    def tokens(self, sentences: Sequence[str]) -> list[tuple[Float[Tensor, "pos d"], list[Span]]]:
        """For each sentence, a vector for each of its tokens, and where in the text those are."""
        layers, mask, offsets = self._run(*sentences)
        joined = torch.cat([F.layer_norm(layers[i], layers[i].shape[-1:]) for i in LAYERS], -1)
        return [
            (vectors[:n], [(start, stop) for start, stop in spans[:n].tolist()])
            for vectors, spans, n in zip(joined, offsets, mask.sum(1), strict=True)
        ]

    @torch.no_grad()
    def _layers(self, *sentences: str) -> tuple[Any, Tensor, Tensor]:
        encoded = self._tokenizer(
            list(sentences),
            padding=True,
            truncation=True,
            max_length=self._model.config.max_position_embeddings,
            return_offsets_mapping=True,
            return_tensors="pt",
        )
        offsets = encoded.pop("offset_mapping")
        layers = self._model(**encoded, output_hidden_states=True).hidden_states
        return layers, encoded["attention_mask"], offsets


def _download() -> str:
    """The model's folder. The network is not asked once the files are here."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    cached = [try_to_load_from_cache(MODEL, file) for file in _FILES]
    if all(isinstance(path, str) for path in cached):
        return os.path.dirname(str(cached[0]))
    return snapshot_download(MODEL, allow_patterns=_FILES, tqdm_class=for_downloads())


class Words:
    """Each word of `corpus` weighs by its rarity there. Any other word only dilutes a sentence."""

    name, threshold = "words", 0.2

    def __init__(self, corpus: Sequence[str]) -> None:
        self._empty = set(stems(_EMPTY_WORDS))
        counts = Counter(word for sentence in corpus for word in self._words(sentence))
        self._columns = {word: column for column, word in enumerate(sorted(counts))}
        self._weights = np.log(len(corpus) / np.array([counts[word] for word in self._columns]))

    def __call__(self, sentences: Sequence[str]) -> Float[np.ndarray, "sentence d"]:
        vectors = np.zeros((len(sentences), len(self._columns)))
        for vector, words in zip(vectors, map(self._words, sentences), strict=True):
            known = [self._columns[word] for word in words if word in self._columns]
            vector[known] = self._weights[known]
            unknown = (len(words) - len(known)) * self._weights.mean() ** 2
            vector /= np.sqrt(vector @ vector + unknown) or 1
        return vectors

    def _words(self, sentence: str) -> set[str]:
        return set(stems(sentence)) - self._empty
