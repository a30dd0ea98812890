"""Which tokens an edit applies to in the forward pass at hand, whoever has called the model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool
from torch import Tensor

from mwi.hooks.access.calls import Calls
from mwi.hooks.access.sites import Point
from mwi.inputs import batches, positions, prompts, uncompiled
from mwi.inputs.positions import Parsed, Positions


class Chooser:
    def __init__(self, model: Any, pos: Positions) -> None:
        self._model, self._pos, self.calls = uncompiled(model), pos, Calls(model)
        self._parsed: dict[tuple[int, int], Parsed] = {}
        self._in_text: tuple[prompts.Prompts, Tensor] | None = None
        self._reached: bool | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self.calls.watching():
            yield
        if self._reached is False:
            raise ValueError(f"pos is {self._pos}, which the generated sequence never reached")

    def require_shape(self, point: Point, acts: Tensor) -> None:
        facts, batch = self.calls.facts(point), batches.running()
        shape = batch.mask.shape if batch and not facts.get("growing") else facts.get("shape")
        pooled = shape and acts.shape[:2] == (shape[0], 1)
        if shape and acts.shape[:2] != shape and not pooled:
            raise ValueError(
                f"{point.name} has shape {[*acts.shape]}, which does not start with the "
                f"[game, pos] of the tokens, {[*shape]}"
            )

    def __call__(self, point: Point, n_games: int, n_pos: int) -> Bool[Tensor, "game pos"]:
        facts, batch = self.calls.facts(point), batches.running()
        growing, n_new = facts.get("growing", False), facts.get("shape", (n_games, n_pos))[1]
        if batch and not growing and n_pos == batch.width:
            return batch.packed(self._of_text(batch.text)[batch.rows])
        if n_pos != n_new and not growing:  # a site that pools the positions is a sequence of one
            facts, n_new = {}, 1
        total, copies = facts.get("past", 0) + n_new, self.calls.copies(n_games)
        parsed = self._parse(*(batch.text.mask.shape if batch else (n_games // copies, total)))
        if positions.is_mask(parsed):  # which says itself where the tokens are
            facts = {key: fact for key, fact in facts.items() if key != "given"}
        real = self._real(facts, n_games, total)[::copies]
        if batch and isinstance(parsed, Tensor):
            parsed = _of_batch(parsed, batch, real)
        found = positions.chosen(parsed, real, growing=growing)[:, -n_pos:]
        if not positions.is_mask(parsed):
            self._reached = self._reached or bool(found.any())
        return found.repeat_interleave(copies, 0)

    def real(self, point: Point, n_games: int, n_pos: int) -> Bool[Tensor, "game total"]:
        """Which tokens of the pass at hand are no padding, with any in the cache before them."""
        facts, batch = self.calls.facts(point), batches.running()
        if batch and not facts.get("growing") and (n_games, n_pos) == batch.mask.shape:
            return batch.mask
        if facts.get("shape", (n_games, n_pos)) != (n_games, n_pos):
            facts = {}
        return self._real(facts, n_games, facts.get("past", 0) + n_pos)

    def _of_text(self, text: prompts.Prompts) -> Tensor:
        if self._in_text is None or self._in_text[0] is not text:
            self._in_text = text, positions.in_text(self._pos, text)
        return self._in_text[1]

    def _parse(self, n_games: int, width: int) -> Parsed:
        # While a sequence grows, what was a mask of its prompt stays one.
        key = n_games, min(width, 3)
        if key not in self._parsed:
            self._parsed[key] = positions.parse(self._pos, *key)
        return self._parsed[key]

    def _real(self, facts: dict[str, Any], n_games: int, total: int) -> Bool[Tensor, "game total"]:
        if "mask" in facts:
            real = facts["mask"].cpu() != 0
        elif "strings" in facts and n_games > 1:  # TransformerLens pads these strings itself
            real = prompts.whole(self._model, facts["strings"]).mask
            real = real.flip(1) if self._model.tokenizer.padding_side == "left" else real
        elif "given" in facts and facts["given"].shape == (n_games, total):
            real = torch.from_numpy(prompts.real_tokens(self._model, facts["given"].cpu().numpy()))
        else:
            return torch.ones(n_games, total, dtype=torch.bool)
        if real.shape != (n_games, total):
            raise ValueError(
                f"the input's mask has shape {[*real.shape]}, for {[n_games, total]} tokens with "
                "those in the cache, so its positions cannot be told"
            )
        return real


def _of_batch(parsed: Tensor, batch: batches.Batch, real: Bool[Tensor, "batch total"]) -> Tensor:
    """The batch's own rows. A mask moves from the user's columns to those of this pass."""
    if not positions.is_mask(parsed):
        return parsed if len(parsed) == 1 else parsed[batch.rows]
    by_place = batch.packed(positions.chosen(parsed, batch.text.mask)[batch.rows])
    by_place = F.pad(by_place, (0, real.shape[1]))
    return by_place.gather(1, (real.cumsum(1) - 1).clamp(min=0))
