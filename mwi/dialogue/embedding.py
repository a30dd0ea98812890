"""Sentences as unit vectors: by a small local model, or by their words alone."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from jaxtyping import Float

from mwi.dialogue.words import stems

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_FILES = ["config.json", "model.safetensors", "tokenizer.json"]
_MAX_TOKENS = 256  # the model was trained on no more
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
        from huggingface_hub import snapshot_download, try_to_load_from_cache

        if not (folder := os.environ.get("MWI_EMBEDDING_MODEL")):
            cached = all(isinstance(try_to_load_from_cache(MODEL, file), str) for file in _FILES)
            folder = snapshot_download(MODEL, allow_patterns=_FILES, local_files_only=cached)

        from safetensors.torch import load_file
        from tokenizers import Tokenizer
        from transformers import BertConfig, BertModel

        self._tokenizer = Tokenizer.from_file(os.path.join(folder, "tokenizer.json"))
        self._tokenizer.enable_padding()
        self._tokenizer.enable_truncation(_MAX_TOKENS)
        weights = load_file(os.path.join(folder, "model.safetensors"))
        weights.pop("embeddings.position_ids", None)
        with torch.random.fork_rng(devices=[]):
            self._model = BertModel(BertConfig.from_pretrained(folder)).eval()
        self._model.load_state_dict(weights)

    @torch.inference_mode()
    def __call__(self, sentences: Sequence[str]) -> Float[np.ndarray, "sentence d"]:
        encoded = self._tokenizer.encode_batch(list(sentences))
        tokens = torch.tensor([sentence.ids for sentence in encoded])
        mask = torch.tensor([sentence.attention_mask for sentence in encoded])
        states = self._model(tokens, mask).last_hidden_state * mask[..., None]
        return torch.nn.functional.normalize(states.sum(1), dim=1).numpy()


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
