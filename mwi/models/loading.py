"""Loading a model, whether it is shipped, published by others, or in a file of the user's."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from mwi.models import builders, checkpoint, importers, published
from mwi.models.catalogue import is_published, locate
from mwi.models.checkpoint import Checkpoint

if TYPE_CHECKING:
    from transformer_lens import HookedTransformer
    from transformer_lens.model_bridge import TransformerBridge


def load(
    model: str | os.PathLike[str],
    *,
    device: str = "cpu",
    world: str | None = None,
    n_heads: int | None = None,
) -> HookedTransformer:
    """Load a trained model as a TransformerLens `HookedTransformer`.

    The weights are exactly as stored: no LayerNorm is folded and nothing is centred. With
    transformer-lens 4, which has no `HookedTransformer`, this returns what `load_bridge` does.

    Args:
        model: The name of a shipped model (`mwi list` prints them), or the folder that
            `train_model` wrote. `"metaothello/classic+nomidflip"`, that paper's six other models
            and `"othello-gpt"` are downloaded from Hugging Face once, and are refused unless they
            play legal moves. The path of a minGPT or TransformerLens state dict is imported.
        device: Where to put the model, such as `"cpu"` or `"cuda"`.
        world: For an imported file, the name of the world whose tokens it was trained on.
        n_heads: For an imported minGPT file, which does not record them, the number of attention
            heads in a layer. The default is 8.

    Returns:
        The model, in evaluation mode. Its `card` is a dict that says how it was made.

    Examples:
        >>> model = mwi.load("classic-6x6")
        >>> model.cfg.n_layers, model.card["world"]
        (8, 'classic-6x6')

    Guide: [models](models.md).
    """
    return _loaded(builders.built, model, device, world, n_heads)


def load_bridge(
    model: str | os.PathLike[str],
    *,
    device: str = "cpu",
    world: str | None = None,
    n_heads: int | None = None,
) -> TransformerBridge:
    """Load a trained model as a `TransformerBridge`, which transformer-lens 3 and 4 both have.

    It has the same logits and activations as the model from `load`, and the same probes fit it.

    Args:
        model: A name, a folder or a file, as for `load`.
        device: Where to put the model, such as `"cpu"` or `"cuda"`.
        world: For an imported file, the name of the world whose tokens it was trained on.
        n_heads: For an imported minGPT file, the number of heads in a layer. The default is 8.

    Returns:
        The model, in evaluation mode, with its `card`.

    Examples:
        >>> type(mwi.load_bridge("classic-6x6")).__name__
        'TransformerBridge'

    Guide: [models](models.md).
    """
    return _loaded(builders.bridge, model, device, world, n_heads)


def read(
    model: str | os.PathLike[str], world: str | None = None, n_heads: int | None = None
) -> Checkpoint:
    """The weights and the card behind anything that `load` takes."""
    if importers.is_foreign(model):
        return importers.read(model, world, n_heads)
    if (world, n_heads) != (None, None):
        raise ValueError("world= and n_heads= are for imported files; a checkpoint has a card")
    return published.read(str(model)) if is_published(model) else checkpoint.read(locate(model))


def _loaded(
    build: Callable[[Checkpoint, str], Any],
    source: str | os.PathLike[str],
    device: str,
    world: str | None,
    n_heads: int | None,
) -> Any:
    with torch.inference_mode(False):  # weights made in that mode could never have gradients
        model = build(read(source, world, n_heads), device)
    if is_published(source):
        published.require_legal_play(str(source), model)
    return model
