"""Clean and corrupt games, and which position of one stands for which of the other."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor

from mwi import inputs
from mwi.choices import require_one_of
from mwi.hooks.access.sites import Hookable
from mwi.hooks.circuits.sweep_grid import Where
from mwi.inputs import positions, prompts
from mwi.inputs.batches import Batch
from mwi.inputs.prompts import Prompts


@dataclass(frozen=True, eq=False)
class Pairs:
    text: Prompts
    """The games of the run that is edited."""
    donors: Prompts
    """Those of the run that gives the activations. If they are as long, they are laid out alike."""
    places: Int[Tensor, "game place"] | None = None
    """In pairs of unequal length, the donor's place for each place that is edited, or -1."""

    @classmethod
    def of(
        cls,
        model: Hookable,
        clean: inputs.Games,
        corrupt: inputs.Games,
        direction: str = "noise",
        pos: Where = None,
    ) -> Pairs:
        require_one_of(direction, ("denoise", "noise"), "direction")
        good, bad = prompts.whole(model, clean), prompts.whole(model, corrupt)
        shapes = f"clean has shape {[*good.tokens.shape]} and corrupt {[*bad.tokens.shape]}"
        if len(good) != len(bad):
            raise ValueError(f"{shapes}; patching needs as many of each")
        text, donors = (bad, good) if direction == "denoise" else (good, bad)
        if not (differ := good._lengths != bad._lengths).any():
            if torch.equal(text.mask, donors.mask):
                return cls(text, donors)
            tokens = text.tokens.clone()
            tokens[text.mask] = donors.tokens[donors.mask]
            return cls(text, replace(text, tokens=tokens))
        if pos is None:
            game = int(differ.byte().argmax())
            raise ValueError(
                f"pair {game} is of unequal length: {good._lengths[game]} clean tokens and "
                f"{bad._lengths[game]} corrupt ({shapes}). Such pairs can be patched only at "
                "positions that both have, such as pos=-1"
            )
        return cls(text, donors, _matched(text, donors, pos))

    def donor(self, batch: Batch) -> Batch:
        if self.places is None:
            return replace(batch, text=self.donors)
        return Batch.of(self.donors, batch.rows, start=batch.span.start)

    def aligned(self, batch: Batch, theirs: Tensor, own: Tensor | None = None) -> Tensor:
        """The donors' activations at the batch's places; and `own` where a place has no partner."""
        if self.places is None:
            return theirs
        places = self.places[batch.rows, : batch.width].to(theirs.device)
        found = theirs[
            torch.arange(len(places), device=theirs.device)[:, None], places.clamp(min=0)
        ]
        lone = (places < 0).view(*places.shape, *[1] * (found.ndim - 2))
        return found if own is None else torch.where(lone, own, found)


def _matched(text: Prompts, donors: Prompts, pos: Where) -> Int[Tensor, "game place"]:
    """The first position that `pos` chooses in a game goes with its partner's first, and so on."""
    found = torch.full(text.mask.shape, -1)
    for each in pos.values() if isinstance(pos, Mapping) else [pos]:
        ours = positions.in_text(each, text)
        is_mask = positions.is_mask(positions.parse(each, *text.mask.shape))
        if is_mask:  # the same columns in both
            theirs = F.pad(ours, (0, donors.mask.shape[1] - ours.shape[1])) & donors.mask
        else:
            theirs = positions.in_text(each, donors)
        if (uneven := ours.sum(1) != theirs.sum(1)).any():
            game = int(uneven.byte().argmax())
            raise ValueError(
                f"pair {game} is of unequal length, and pos chooses {ours[game].sum()} tokens of "
                f"one game and {theirs[game].sum()} of the other; choose positions that both have"
            )
        at, new = (ours.nonzero()[:, 0], _places(text, ours)), _places(donors, theirs)
        if is_mask:
            _require_alike(at[0], at[1], new, text, donors)
        if ((found[at] >= 0) & (found[at] != new)).any():
            raise ValueError("two names in pos are one token of a game, and two of its partner")
        found[at] = new
    return found


def _require_alike(
    games: Int[Tensor, " n"], ours: Int[Tensor, " n"], theirs: Int[Tensor, " n"], *sides: Prompts
) -> None:
    """A column must be one position in both games: from their ends, or short of the last token."""
    own, other = (side._lengths[games] - x for side, x in zip(sides, (ours, theirs), strict=True))
    alike = (own == other) | ((ours == theirs) & (torch.minimum(own, other) > 1))
    if not alike.all():
        raise ValueError(
            f"the mask pos marks different positions in the two games of pair "
            f"{games[~alike][0]}, as pairs are of unequal length; give numbers, such as pos=-1"
        )


def _places(text: Prompts, chosen: Bool[Tensor, "game pos"]) -> Int[Tensor, " n"]:
    return (text.mask.cumsum(1) - 1)[chosen]
