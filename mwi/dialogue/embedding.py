"""Sentences as unit vectors: by a small local model, or by their words alone."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import nn

from mwi.dialogue.words import stems

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_FILES = ["config.json", "model.safetensors", "tokenizer.json"]
_MAX_TOKENS = 256  # the model was trained on no more
_EMBEDDINGS = (
    *(f"{table}_embeddings.weight" for table in ("word", "position", "token_type")),
    "LayerNorm.weight",
    "LayerNorm.bias",
)
_LAYER_NAMES = {
    "self_attn.in_proj_": [f"attention.self.{part}" for part in ("query", "key", "value")],
    "self_attn.out_proj.": ["attention.output.dense"],
    "norm1.": ["attention.output.LayerNorm"],
    "linear1.": ["intermediate.dense"],
    "linear2.": ["output.dense"],
    "norm2.": ["output.LayerNorm"],
}
_EMPTY_WORDS = """a an the i me my you your we us it its is am are was be to of and or in on at for
with as so that this do can will what how please let lets have has from by if about"""


class Embedder(Protocol):
    name: str
    threshold: float
    """The least similarity that counts as a fit. `scripts/tune_routing.py` chose it."""

    def __call__(self, sentences: Sequence[str], /) -> Float[np.ndarray, "sentence d"]: ...


class MiniLM:
    """Downloaded once, 90 MB. `MWI_EMBEDDING_MODEL` names a folder that holds it instead.

    It is a BERT on torch's own layers, as importing transformers would double the wait for a reply.
    """

    name, threshold = "embedding", 0.35

    def __init__(self) -> None:
        folder = Path(os.environ.get("MWI_EMBEDDING_MODEL") or _download())
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.enable_padding()
        self._tokenizer.enable_truncation(_MAX_TOKENS)
        self._weights = load_file(folder / "model.safetensors")
        cfg = json.loads((folder / "config.json").read_bytes())
        self._eps = cfg["layer_norm_eps"]
        self._layers = [self._layer(cfg, index) for index in range(cfg["num_hidden_layers"])]

    @torch.inference_mode()
    def __call__(self, sentences: Sequence[str]) -> Float[np.ndarray, "sentence d"]:
        encoded = self._tokenizer.encode_batch(list(sentences))
        tokens = torch.tensor([sentence.ids for sentence in encoded])
        padding = torch.tensor([sentence.attention_mask for sentence in encoded]) == 0
        word, position, kind, *norm = (self._weights[f"embeddings.{name}"] for name in _EMBEDDINGS)
        x = word[tokens] + position[: tokens.shape[1]] + kind[0]
        x = F.layer_norm(x, x.shape[-1:], norm[0], norm[1], self._eps)
        for layer in self._layers:
            x = layer(x, src_key_padding_mask=padding)
        return F.normalize(x.masked_fill(padding[..., None], 0).sum(1), dim=1).numpy()

    def _layer(self, cfg: dict[str, Any], index: int) -> nn.Module:
        sizes = cfg["hidden_size"], cfg["num_attention_heads"], cfg["intermediate_size"]
        layer = nn.TransformerEncoderLayer(
            *sizes, activation="gelu", layer_norm_eps=self._eps, batch_first=True, device="meta"
        )
        weights = {
            ours + kind: torch.cat(
                [self._weights[f"encoder.layer.{index}.{t}.{kind}"] for t in theirs]
            )
            for ours, theirs in _LAYER_NAMES.items()
            for kind in ("weight", "bias")
        }
        layer.load_state_dict(weights, assign=True)
        return layer.eval()


def _download() -> str:
    """The model's folder. The network is not asked once the files are here."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    cached = [try_to_load_from_cache(MODEL, file) for file in _FILES]
    if all(isinstance(path, str) for path in cached):
        return os.path.dirname(str(cached[0]))
    return snapshot_download(MODEL, allow_patterns=_FILES)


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
