"""A model's activations as plain tensors, whole or a batch at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from jaxtyping import Float
from torch import Tensor

from mwi import inputs
from mwi.cleanup import tool
from mwi.hooks.access import sites
from mwi.hooks.access.sites import Hookable
from mwi.hooks.core import capture
from mwi.inputs import prompts

_MAX_BYTES = 8 * 2**30


@tool
def activations(
    model: Hookable,
    games: inputs.Games,
    *,
    site: str = "resid_post",
    layers: Iterable[int] | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
) -> Float[Tensor, "layer game pos *d"]:
    """Run a model on some games, and return its activations at one site.

    The games go through in batches, without gradients or dropout, and only the layers asked for
    are kept. Any edit of an enclosing `with` block is in force. Positions past the model's context
    are left out. Padding repeats each game's last real activation, and `acts[:, games.mask]` drops
    it.

    Args:
        model: Any model that mwi's tools take.
        games: `Episodes`, text or tokens, in any form that `prompts` takes.
        site: The place in each layer, such as `"resid_post"`, `"mlp_post"` or `"z"`; or one hook's
            full name, which is a site of one layer.
        layers: The layers to keep, in this order. By default they are all kept.
        device: Where to collect the result. By default it stays on the model's device.
        batch_size: Games in a batch. By default a batch has about 2,000 tokens.

    Returns:
        A tensor `[layer, game, pos, d]`, or `[layer, game, pos, head, d_head]` at a site with
        heads. Past 8 GB it is refused; `stream_activations` has no limit.

    Examples:
        >>> model, games = mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(4)
        >>> mwi.activations(model, games, layers=[5]).shape
        torch.Size([1, 4, 32, 256])

    Guide: [activations](hooks.md#activations).
    """
    games = prompts.fitted(model, games)
    n_games, whole = len(games), torch.empty(0)
    batches = stream_activations(
        model, games, site=site, layers=layers, device=device, batch_size=batch_size
    )
    for rows, acts in batches:
        if not rows.start:
            if (size := acts.nbytes // acts.shape[1] * n_games) > _MAX_BYTES:
                raise ValueError(
                    f"these activations would take {size / 2**30:.1f} GB, and the limit is 8; name "
                    "fewer layers, or use mwi.stream_activations"
                )
            whole = acts.new_empty(len(acts), n_games, *acts.shape[2:])
        whole[:, rows] = acts
    return whole


def stream_activations(
    model: Hookable,
    games: inputs.Games,
    *,
    site: str = "resid_post",
    layers: Iterable[int] | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
) -> Iterator[tuple[slice, Float[Tensor, "layer batch pos *d"]]]:
    """Yield what `activations` returns a batch at a time, so that memory does not grow with games.

    Between batches the model carries none of this function's hooks, so it can be used for other
    things. Do not change its weights or start an edit until the loop has ended.

    Args:
        model: Any model that mwi's tools take.
        games: `Episodes`, text or tokens, in any form that `prompts` takes.
        site: The place in each layer, or one hook's full name.
        layers: The layers to keep, in this order. By default they are all kept.
        device: Where to put each batch. By default it stays on the model's device.
        batch_size: Games in a batch. By default a batch has about 2,000 tokens.

    Returns:
        An iterator of pairs: the slice of `games` that a batch covers, and its activations.

    Examples:
        >>> model, games = mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(5)
        >>> for rows, acts in mwi.stream_activations(model, games, layers=[5], batch_size=3):
        ...     print(len(games[rows]), acts.shape)
        3 torch.Size([1, 3, 32, 256])
        2 torch.Size([1, 2, 32, 256])

    Guide: [activations](hooks.md#activations).
    """
    points = sites.resolve(model, site)
    points = [points[layer] for layer in sites.chosen_layers(points, layers)]
    place = None if device is None else inputs.usable_device(device, "keep activations")
    batches = capture.read(model, prompts.fitted(model, games), points, "reading", None, batch_size)
    return ((rows, acts.to(place)) for rows, acts in batches)
