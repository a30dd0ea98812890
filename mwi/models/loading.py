"""Loading a model, whether it is shipped, published by others, or in a file of the user's."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from mwi.models import builders, checkpoint, importers, published
from mwi.models.catalogue import is_published, locate
from mwi.models.checkpoint import Checkpoint
from mwi.models.importers import Told

if TYPE_CHECKING:
    from transformer_lens import HookedTransformer
    from transformer_lens.model_bridge import TransformerBridge


def load(
    model: str | os.PathLike[str],
    *,
    device: str = "cpu",
    world: str | None = None,
    n_heads: int | None = None,
    act_fn: str | None = None,
    normalization_type: str | None = None,
) -> HookedTransformer:
    """Load a trained model as a TransformerLens `HookedTransformer`.

    The weights are exactly as stored: no LayerNorm is folded and nothing is centred. With
    transformer-lens 4, which has no `HookedTransformer`, this returns what `load_bridge` does.

    Args:
        model: The name of a shipped model (`mwi list` prints them), or the folder that
            `train_model` wrote. `"metaothello/classic+nomidflip"`, that paper's six other models
            and `"othello-gpt"` are downloaded from Hugging Face once, and are refused unless they
            play legal moves. A file of minGPT, nanoGPT or TransformerLens is imported, and what it
            does not record must be given.
        device: Where to put the model, such as `"cpu"` or `"cuda"`.
        world: For an imported file, the name of the world whose tokens it was trained on.
        n_heads: For an imported minGPT file, the number of attention heads in a layer.
        act_fn: For an imported TransformerLens file, the MLPs' nonlinearity, such as `"relu"`.
        normalization_type: For such a file whose norms have no weights, `"LNPre"` or `"RMSPre"`.

    Returns:
        The model, in evaluation mode. Its `card` is a dict that says how it was made.

    Examples:
        >>> model = mwi.load("classic-6x6")
        >>> model.cfg.n_layers, model.card["world"]
        (8, 'classic-6x6')

    Guide: [models](models.md).
    """
    return _loaded(builders.built, model, device, Told(world, n_heads, act_fn, normalization_type))


def load_bridge(
    model: str | os.PathLike[str],
    *,
    device: str = "cpu",
    world: str | None = None,
    n_heads: int | None = None,
    act_fn: str | None = None,
    normalization_type: str | None = None,
) -> TransformerBridge:
    """Load a trained model as a `TransformerBridge`, which transformer-lens 3 and 4 both have.

    It has the same logits and activations as the model from `load`, and the same probes fit it.

    Args:
        model: A name, a folder or a file, as for `load`.
        device: Where to put the model, such as `"cpu"` or `"cuda"`.
        world: For an imported file, the name of the world whose tokens it was trained on.
        n_heads: For an imported minGPT file, the number of heads in a layer.
        act_fn: For an imported TransformerLens file, as for `load`.
        normalization_type: Likewise.

    Returns:
        The model, in evaluation mode, with its `card`.

    Examples:
        >>> type(mwi.load_bridge("classic-6x6")).__name__
        'TransformerBridge'

    Guide: [models](models.md).
    """
    return _loaded(builders.bridge, model, device, Told(world, n_heads, act_fn, normalization_type))


def read(model: str | os.PathLike[str]) -> Checkpoint:
    """The weights and the card behind anything that `load` takes."""
    return _read(model, Told())[0]


def _read(model: str | os.PathLike[str], told: Told) -> tuple[Checkpoint, bool]:
    if importers.is_foreign(model):
        return importers.read(model, told)
    if told != Told():
        given = next(name for name, value in told._asdict().items() if value is not None)
        raise ValueError(f"{given}= is for imported files; a checkpoint has a card")
    if is_published(model):
        return published.read(str(model)), True
    return checkpoint.read(locate(model)), False


def _loaded(
    build: Callable[[Checkpoint, str], Any], source: str | os.PathLike[str], device: str, told: Told
) -> Any:
    with torch.inference_mode(False):  # weights made in that mode could never have gradients
        stored, assumed = _read(source, told)
        model = build(stored, device)
    if assumed:
        published.require_legal_play(str(source), model)
    return model
