"""Text and a model's tokens: by its tokenizer, or else by the names of its world's tokens."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from mwi import inputs
from mwi.viz.labels import visible

_LETTER = r"[^\W\u2e80-\U0010ffff]"  # scripts from there on have no spaces between their words


def tokenizer_of(model: Any) -> Any:
    """None for a model that has no tokenizer and does have a world."""
    if (tokenizer := getattr(model, "tokenizer", None)) is not None or inputs.world_of(model):
        return tokenizer
    if name := _pretrained_name(model):
        from transformers import AutoTokenizer

        model.tokenizer = AutoTokenizer.from_pretrained(name)
        return model.tokenizer
    raise ValueError("the model has no tokenizer; pass tokens, or use mwi.wrap(..., tokenizer=)")


def is_text(given: Any) -> bool:
    """Whether this is one string, or one chat."""
    messages = given if isinstance(given, list | tuple) and given else [None]
    return isinstance(given, str) or all(isinstance(x, Mapping) and "role" in x for x in messages)


def encode(model: Any, text: str | Sequence[Mapping[str, Any]]) -> list[int]:
    """As the model itself would, with any token that it puts first or last and the text lacks."""
    tokenizer = tokenizer_of(model)
    if not isinstance(text, str):
        if not getattr(tokenizer, "chat_template", None):
            raise ValueError("the model's tokenizer has no chat template; pass strings")
        replies = text[-1]["role"] != "assistant"
        options = {"add_generation_prompt": replies, "return_dict": True}
        return list(tokenizer.apply_chat_template(list(text), **options)["input_ids"])
    if tokenizer is None:
        return _by_name(model, text)
    bare = tokenizer.encode(text, add_special_tokens=False)
    if hasattr(model, "to_tokens"):
        whole = model.to_tokens(text, truncate=False)[0].tolist()
    else:
        whole = list(tokenizer(text)["input_ids"])
    # A chat template has written every special token that the model should see.
    opened = bare and whole[0] == bare[0] and bare[0] in tokenizer.all_special_ids
    return bare if opened else whole


def single_token(model: Any, word: str) -> int:
    """The token that would stand for `word` if a prompt went on with it."""
    if (tokenizer := tokenizer_of(model)) is None:
        tokens = _by_name(model, word)
    else:
        tokens = _continuing(tokenizer, word)
        if tokenizer.unk_token_id in tokens and word != tokenizer.unk_token:
            raise ValueError(f"{word!r} is not in the tokenizer's vocabulary")
    if len(tokens) != 1:
        raise ValueError(f"{word!r} is {len(tokens)} tokens, {tokens}; pass the one that you mean")
    return tokens[0]


def _continuing(tokenizer: Any, word: str) -> list[int]:
    """SentencePiece puts a space before a text, so the word is encoded after something else."""
    for start in ("\n", "."):
        first, both = (tokenizer.encode(x, add_special_tokens=False) for x in (start, start + word))
        if first and len(both) > len(first) and both[: len(first)] == first:
            return both[len(first) :]
    return tokenizer.encode(word, add_special_tokens=False)


def occurrences(model: Any, tokens: Sequence[int], word: str) -> list[list[int]]:
    """For each place where `word` stands as a whole word, the positions of its tokens."""
    if (tokenizer := tokenizer_of(model)) is None:
        n = len(wanted := _by_name(model, word))
        return [[*range(i, i + n)] for i in range(len(tokens)) if tokens[i : i + n] == wanted]

    def decode(some: Sequence[int]) -> str:
        return tokenizer.decode(some, clean_up_tokenization_spaces=False)

    # The tokenizer may change a word's case or spacing, so the word goes through it too.
    word = decode(tokenizer.encode(word, add_special_tokens=False))
    word = word.strip() or word
    before, after = (
        look if re.match(_LETTER, end) else ""
        for look, end in [(f"(?<!{_LETTER})", word[:1]), (f"(?!{_LETTER})", word[-1:])]
    )
    ends = [len(decode(tokens[:n])) for n in range(len(tokens) + 1)]
    return [
        [
            i
            for i in range(len(tokens))
            if ends[i + 1] > match.start() and (ends[i] < match.end() or ends[i + 1] == match.end())
        ]
        for match in re.finditer(before + re.escape(word) + after, decode(tokens))
    ]


def names(model: Any, tokens: Sequence[int]) -> list[str]:
    """Each token as text that can be seen or, where nothing names it, as its number."""
    if world := inputs.world_of(model):
        return [visible(world.vocab[x]) if x < len(world.vocab) else str(x) for x in tokens]
    if getattr(model, "tokenizer", None) is None and not _pretrained_name(model):
        return [*map(str, tokens)]
    tokenizer = tokenizer_of(model)
    texts = tokenizer.batch_decode([[token] for token in tokens])
    pieces = (piece or "" for piece in tokenizer.convert_ids_to_tokens([*tokens]))
    return [*map(visible, texts, pieces)]


def by_place(model: Any, text: Any) -> dict[int, str]:
    """The token at each position of `Prompts`, also counted from the end, for a table's rows.

    Where the games differ, it is the first game's, after "e.g.".
    """
    if text.tokens.is_floating_point():
        return {}
    games = [tokens[real].tolist() for tokens, real in zip(text.tokens, text.mask, strict=True)]
    first, words = games[0], names(model, games[0])
    return {
        place: "e.g. " * any(x[place:][:1] != [first[place]] for x in games) + words[place]
        for place in range(-len(first), len(first))
    }


def padding_token(model: Any) -> int | None:
    """Where a pretrained model has none, people pad with its end-of-text token."""
    tokenizer, config = getattr(model, "tokenizer", None), _config(model)
    found = [getattr(source, "pad_token_id", None) for source in (tokenizer, config)]
    if tokenizer is not None or _pretrained_name(model):
        found += [getattr(source, "eos_token_id", None) for source in (tokenizer, config)]
    return next((token for token in found if isinstance(token, int)), None)


def _config(model: Any) -> Any:
    return getattr(getattr(model, "module", None), "config", None)


def _pretrained_name(model: Any) -> str:
    return getattr(_config(model), "name_or_path", "")


def _by_name(model: Any, text: str) -> list[int]:
    world = inputs.world_of(model)
    assert world is not None
    return world.parse(text)
