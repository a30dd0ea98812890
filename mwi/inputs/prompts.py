"""Anyone's input, in any of its usual forms, as tokens and a mask. Every tool starts here."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from numpy.typing import ArrayLike
from torch import Tensor

from mwi import inputs
from mwi.inputs import tokenizing
from mwi.worlds.base import Episodes, as_array, token_array


@dataclass(frozen=True, eq=False, repr=False)
class Prompts:
    """A batch of token sequences of any lengths, which knows its padding. `prompts` returns it.

    Attributes:
        tokens: A tensor `[game, pos]`. A *game* is one prompt.
        mask: A boolean tensor of that shape, which is false at padding.

    Examples:
        >>> text = mwi.prompts(mwi.load("classic-6x6"), ["c2 b2 b3", "c2 d2"])
        >>> text.last().int().tolist()
        [[0, 0, 1], [0, 1, 0]]

    Guide: [text and padding](hooks.md#text-and-padding).
    """

    tokens: Int[Tensor, "game pos"]
    mask: Bool[Tensor, "game pos"]
    _model: Any = None
    _n_cut: int = 0
    """How many columns were left out, as they do not fit the context."""
    _whole_lengths: Int[Tensor, " game"] | None = None
    """The games' lengths before that."""

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, games: int | slice | ArrayLike) -> Prompts:
        if isinstance(games, tuple):
            raise TypeError("Prompts select whole games; for positions, index text.tokens")
        rows: Any = games if isinstance(games, slice) else np.atleast_1d(as_array(games))
        lengths = None if self._whole_lengths is None else self._whole_lengths[rows]
        return replace(self, tokens=self.tokens[rows], mask=self.mask[rows], _whole_lengths=lengths)

    def __repr__(self) -> str:
        return f"<{len(self)} prompts of up to {self.mask.shape[1]} tokens>"

    def last(self) -> Bool[Tensor, "game pos"]:
        """Return the mask that is true at each prompt's last token."""
        real = self._uncut
        return real & (real.cumsum(1) == real.sum(1, keepdim=True))

    def find(
        self, word: str | int | Sequence[str] | Sequence[int], *, occurrence: int | None = None
    ) -> Bool[Tensor, "game pos"]:
        """Return the mask that is true at the tokens of a word. A prompt that lacks it is an error.

        Args:
            word: A whole word or phrase, with or without its leading space, or a token's number.
                A list gives one for each prompt.
            occurrence: Where the word stands more than once, which to take: 0 for the first, or -1
                for the last. By default they are all taken.
        """
        each = np.atleast_1d(as_array(word)).tolist()
        if len(each) not in (1, len(self)) or "" in each:
            raise ValueError(f"find takes a word, or one for each of the {len(self)} prompts")
        found, mask = torch.zeros(self.mask.shape, dtype=torch.bool), self.mask.cpu()
        for game, wanted in enumerate(each * len(self) if len(each) == 1 else each):
            tokens = self.tokens[game].cpu()[mask[game]].tolist()
            if isinstance(wanted, str):
                places = tokenizing.occurrences(self._model, tokens, wanted)
            else:
                places = [[place] for place, token in enumerate(tokens) if token == wanted]
            if not -len(places) <= (occurrence or 0) < len(places):
                raise ValueError(f"prompt {game} has {wanted!r} {len(places)} times, too few")
            for place in places if occurrence is None else [places[occurrence]]:
                found[game, mask[game].nonzero()[place, 0]] = True
        return found.to(self.mask.device)

    @property
    def _uncut(self) -> Bool[Tensor, "game pos"]:
        if self._whole_lengths is None:
            return self.mask
        return torch.arange(self.mask.shape[1] + self._n_cut) < self._whole_lengths[:, None]

    @cached_property
    def _lengths(self) -> Int[Tensor, " game"]:
        return self.mask.sum(1)

    @cached_property
    def _is_padded(self) -> bool:
        return not self.mask.all()

    @cached_property
    def _starts_flush(self) -> bool:
        return is_flush(self.mask)

    def _right_padded(self) -> Prompts:
        if self._starts_flush:
            return self
        order = (~self.mask).byte().argsort(dim=1, stable=True)
        return replace(self, tokens=self.tokens.gather(1, order), mask=self.mask.gather(1, order))


def prompts(model: Any, given: Any, *, mask: Tensor | ArrayLike | None = None) -> Prompts:
    """Turn text or tokens of any lengths into one batch that knows where its padding is.

    Every tool takes these same forms directly. Call this yourself to name positions with `last` and
    `find`, or to give a mask. Whichever side the padding is on, a tool gives each prompt the
    numbers that it would get alone.

    Args:
        model: The model that the prompts are for.
        given: A string or a list of them; a chat, as a list of messages with a `role` and a
            `content`, or a list of chats; lists of tokens, which may differ in length; what a
            Hugging Face tokenizer returns; `Episodes`; or an array of tokens `[game, pos]`. Strings
            go through the model's tokenizer. For a model of a world they are its tokens' names.
        mask: With an array of tokens, 1 or true at real tokens and 0 or false at padding.

    Returns:
        `Prompts`, on the model's device. Padding that was given stays where it is, and any that has
        to be added goes on the right.

    Examples:
        >>> model = mwi.load("classic-6x6")
        >>> mwi.prompts(model, [[9, 8, 14], [9, 10]]).mask.tolist()
        [[True, True, True], [True, True, False]]
        >>> mwi.prompts(model, [[9, 8, 14], [0, 9, 10]], mask=[[1, 1, 1], [0, 1, 1]]).find("c2")
        tensor([[ True, False, False],
                [False,  True, False]])

    Guide: [text and padding](hooks.md#text-and-padding).
    """
    text, device = _read(model, given, mask), inputs.device(model)
    return replace(text, tokens=text.tokens.to(device), mask=text.mask.to(device))


def whole(model: Any, given: Any) -> Prompts:
    """On the CPU, for a tool that reads each game's end. Every game must fit the context."""
    text = _read(model, given, None)
    if (longest := int(text._lengths.max())) > (n_ctx := inputs.size(model, "n_ctx") or longest):
        raise ValueError(f"the games have {longest} tokens, and the context holds {n_ctx}")
    return text


def fitted(model: Any, given: Any) -> Prompts:
    """On the CPU, with as much of each game as fits the context. Text is never cut."""
    text, n_ctx = _read(model, given, None), inputs.size(model, "n_ctx")
    if n_ctx is None or text.mask.shape[1] <= n_ctx:
        return text
    may_be_cut = isinstance(given, Episodes | Tensor | np.ndarray) or inputs.world_of(model)
    if not (text._starts_flush and may_be_cut):
        return whole(model, text)
    return Prompts(
        text.tokens[:, :n_ctx],
        text.mask[:, :n_ctx],
        model,
        text.mask.shape[1] - n_ctx,
        text._lengths,
    )


def as_episodes(model: Any, given: Any) -> Episodes:
    """Games that can be labelled, padded on the right. Tokens are read in the model's world."""
    if isinstance(given, Episodes):
        if is_flush(given.mask):
            return given
        text = _read(model, given, None)._right_padded()
        return replace(given, tokens=(text.tokens * text.mask).numpy(), mask=text.mask.numpy())
    if (world := inputs.world_of(model)) is None:
        if inputs.size(model, "d_observation"):
            raise ValueError("bare observations have no labels; pass agent.play(), or a Target")
        raise ValueError("bare tokens have no labels; pass world.from_tokens(tokens), or a Target")
    text = _read(model, given, None)._right_padded()
    games = world.from_tokens(text.tokens.where(text.mask, world.padding or 0).numpy())
    return replace(games, mask=games.mask & text.mask.numpy())


def real_tokens(model: Any, tokens: Int[np.ndarray, "game pos"]) -> Bool[np.ndarray, "game pos"]:
    """The mask of bare tokens. A world's padding at either end of a game is known for what it is.

    A tokenizer's padding may also be a token of the text, so where it looks like padding it is
    refused.
    """
    world = inputs.world_of(model)
    if (token := tokenizing.padding_token(model) if world is None else world.padding) is None:
        return np.ones(tokens.shape, dtype=bool)
    leading, trailing = ((x == token).cumprod(1).astype(bool) for x in (tokens, tokens[:, ::-1]))
    if world is not None:
        return ~(leading | trailing[:, ::-1])
    # The same token often opens or closes every prompt, once, and is then no padding.
    for run in (leading.sum(1), trailing.sum(1)) if tokens.shape[1] > 1 else ():
        if (suspect := run > min(run.min(), 1)).any():
            raise ValueError(
                f"game {suspect.argmax()} seems to be padded with token {token}, and has no mask. "
                "Pass the strings, the tokenizer's output or mwi.prompts(model, tokens, mask=...); "
                "in a call of your own, pass an attention_mask"
            )
    return np.ones(tokens.shape, dtype=bool)


def is_flush(mask: Any) -> bool:
    """Whether all the padding is on the right."""
    return not (mask[:, 1:] & ~mask[:, :-1]).any()


def _is_ragged(games: Any) -> bool:
    """Whether these are games in a list that no one array can hold as `[game, pos]`."""
    shapes = {as_array(game).shape for game in games} if isinstance(games, list | tuple) else {()}
    each_one_game = all(len(shape) == 1 or shape[:-1] == (1,) for shape in shapes)
    return each_one_game and (len(shapes) > 1 or any(len(shape) == 2 for shape in shapes))


def _read(model: Any, given: Any, mask: Any) -> Prompts:
    if isinstance(given, Prompts | Episodes) and mask is not None:
        raise ValueError(f"{type(given).__name__} have a mask of their own; leave out mask=")
    if isinstance(given, Prompts):
        if given._model is model:
            return replace(given, tokens=given.tokens.cpu(), mask=given.mask.cpu())
        given, mask = given.tokens, given.mask
    if isinstance(given, Episodes) or inputs.size(model, "d_observation"):
        tokens, real = inputs.checked(model, given)
    else:
        tokens, real = _tokens_and_mask(model, given, mask)
    arrays = (np.require(tokens, requirements=["C", "W"]), np.require(real, bool, ["C", "W"]))
    return Prompts(torch.from_numpy(arrays[0]), torch.from_numpy(arrays[1]), model)


def _tokens_and_mask(model: Any, given: Any, mask: Any) -> tuple[np.ndarray, np.ndarray]:
    d_vocab, from_text = inputs.vocab_size(model) or sys.maxsize, False
    if isinstance(given, Mapping):
        given, mask = _of_a_tokenizer(given, mask)
    given = [given] if tokenizing.is_text(given) else given
    if (
        hasattr(given, "tolist")
        and not isinstance(given, Tensor)
        and np.asarray(given).dtype.kind in "OU"
    ):
        given = given.tolist()  # a column of a table
    if isinstance(given, list | tuple) and given and all(map(tokenizing.is_text, given)):
        given, from_text = [tokenizing.encode(model, text) for text in given], True
    if from_text or _is_ragged(given):
        rows = [as_array(game).reshape(-1) for game in given]
        masks = [np.ones(len(row)) for row in rows] if mask is None else mask
        if [np.size(as_array(each)) for each in masks] != [len(row) for row in rows]:
            raise ValueError("the mask does not have one entry for each token")
        width = max(max(map(len, rows)), 1)
        given, mask = (
            np.stack([np.pad(as_array(row).reshape(-1), (0, width - np.size(row))) for row in part])
            for part in (rows, masks)
        )
    if mask is None:
        tokens = token_array(given, d_vocab)
        if (mask := real_tokens(model, tokens)).any(1).all():
            return tokens, mask
    tokens, mask = (np.atleast_2d(as_array(part)) for part in (given, mask))
    if mask.shape != tokens.shape or not np.isin(mask, (0, 1)).all():
        raise ValueError(
            f"the mask must hold 0s and 1s in the tokens' shape, {[*tokens.shape]}; it has shape "
            f"{[*mask.shape]} and values from {mask.min(initial=1)} to {mask.max(initial=0)}"
        )
    if not (lengths := mask.sum(1)).all():
        raise ValueError(f"prompt {lengths.argmin()} has no tokens")
    # Padding may be a number that is no token, such as -100.
    usable = (mask == 1) | ((tokens >= 0) & (tokens < d_vocab))
    return token_array(np.where(usable, tokens, 0), d_vocab), mask == 1


def _of_a_tokenizer(encoded: Mapping[str, Any], mask: Any) -> tuple[Any, Any]:
    if "input_ids" not in encoded:
        raise ValueError(f"a tokenizer's output has input_ids, and this has {', '.join(encoded)}")
    if any(as_array(row).any() for row in encoded.get("token_type_ids", ())):
        raise ValueError("pairs of sentences, with token_type_ids, are not supported")
    return encoded["input_ids"], encoded.get("attention_mask") if mask is None else mask
