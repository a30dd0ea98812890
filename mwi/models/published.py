"""The models of MetaOthello and Othello-GPT, downloaded from their authors' repositories."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from mwi.evaluation import evaluate
from mwi.models import importers
from mwi.models.catalogue import PUBLISHED, is_published
from mwi.models.checkpoint import Checkpoint
from mwi.viz.progress import for_downloads
from mwi.worlds import registry
from mwi.worlds.base import TUNE_SEED

_GAMES = 3
_LEAST_LEGAL = 0.9
"""The authors report over 99%, and random weights get about 15%."""


def download(name: str) -> Path:
    """The model's file in Hugging Face's cache. Once it is there, no network is needed."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository, file, *_ = PUBLISHED[name]
    if isinstance(cached := try_to_load_from_cache(repository, file), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(repository, file, tqdm_class=for_downloads()))
    except Exception as error:  # the kinds depend on the hub's version, and on its HTTP library
        raise FileNotFoundError(
            f"{name} is not in the cache, and {file} could not be downloaded from "
            f"https://huggingface.co/{repository} ({type(error).__name__}). If you are offline, "
            "try again with a connection, or get that file another way and pass its path"
        ) from error


def read(name: str) -> Checkpoint:
    entry = PUBLISHED[name]
    stored, _ = importers.read(download(name), importers.Told(entry.world, 8, "gelu", "LNPre"))
    stored.card["notes"] = [
        f"Trained by {entry.authors}, and imported from {entry.file} in the Hugging Face "
        f"repository {entry.repository}."
    ]
    return stored


def require_legal_play(name: str, model: Any) -> None:
    """Weights in the wrong architecture would still give numbers, but not this."""
    for variant in re.sub(r":[^+]*", "", model.card["world"]).split("+"):
        legal = evaluate(model, registry.world(variant).sample(_GAMES, TUNE_SEED)).top1_legal
        if legal >= _LEAST_LEGAL:
            continue
        found = (
            f"{name} does not play {variant}: its top move is legal only {legal:.0%} of the time"
        )
        if not is_published(name):
            raise ValueError(
                f"{found} in the published models' architecture. Say what its own is, with "
                "n_heads= for minGPT, or act_fn= and normalization_type= for TransformerLens"
            )
        # The cache's path is a link, which would only be made again.
        raise ValueError(
            f"{found}. Either mwi imports it wrongly, or {download(name)} is not that model. To "
            f"download it again, remove {download(name).resolve()}"
        )
