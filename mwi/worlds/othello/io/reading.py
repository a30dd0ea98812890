"""Lines of a file, gathered into games and checked against the rules."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int, Shaped

from mwi.worlds.base import padded
from mwi.worlds.othello.io import formats
from mwi.worlds.othello.io.notation import MAX_PLIES, Line, parse
from mwi.worlds.othello.variants import PAD, Variant

_LINES_THAT_SHOW_THE_LAYOUT = 200
_SUFFIXES = (
    ".txt",
    ".pgn",
    ".ggf",
    ".sgf",
    ".wtb",
    ".csv",
    ".tsv",
    ".json",
    ".jsonl",
    ".npy",
    ".npz",
)
_MAX_FOLDER_BYTES = 256 * 2**20


@dataclass(frozen=True)
class _Attempt:
    """A record played under one variant, as far as it is legal."""

    variant: Variant
    tokens: Int[np.ndarray, " pos"]
    n_legal: int
    """Plies, with the passes that were left out."""
    n_written: int
    """How many of the record's own moves those are."""


def read(
    path: Path, variants: Sequence[Variant], skip_invalid: bool, column: str | int | None = None
) -> tuple[Int[np.ndarray, "game pos"], Shaped[np.ndarray, " game"], tuple[str, ...]]:
    """The games' tokens, where each stands in its file, and why any others were skipped."""
    games, origins, skipped = [], [], []
    for file in _files(path) if path.is_dir() else [path]:
        try:
            lines = formats.lines(file, variants[0].size, column)
        except ValueError as error:
            raise ValueError(f"{file}: {error}") from error
        name = file.relative_to(path) if path.is_dir() else file.name
        for record in _records(lines, variants):
            try:
                games.append(_tokens(record, variants))
                origins.append(f"{name}, {record[0].place}")
            except ValueError as error:
                if not skip_invalid:
                    raise ValueError(f"{file}, {error}") from None
                skipped.append(f"{file}, {error}")
    if not games:
        raise ValueError(f"no valid game in {skipped[0]}" if skipped else f"{path} holds no games")
    return padded(games), np.array(origins), tuple(skipped)


def transcribed(given: Any, variants: Sequence[Variant]) -> Any:
    """The tokens of one transcript or of a list of them. Anything else is returned as it is."""
    texts = [given] if isinstance(given, str) else given
    if not (isinstance(texts, list | tuple) and texts and all(isinstance(x, str) for x in texts)):
        return given
    if len(texts) > 1 and all(text.lower() in variants[0].move_index for text in texts):
        texts = [" ".join(texts)]  # one game's moves
    return padded([_tokens([parse(text, f"game {i}")], variants) for i, text in enumerate(texts)])


def _files(folder: Path) -> list[Path]:
    shown = (
        p for p in folder.rglob("*") if p.is_file() and "/." not in f"/{p.relative_to(folder)}"
    )
    files = {file: formats.suffix_of(file) in _SUFFIXES for file in sorted(shown)}
    if others := [file.name for file, known in files.items() if not known]:
        message = (
            f"{folder}: {len(others)} files are not read, as their suffix is not a game file's"
        )
        warnings.warn(f"{message}; the first is {others[0]}", stacklevel=2)
    if sum(file.stat().st_size for file, known in files.items() if known) > _MAX_FOLDER_BYTES:
        raise ValueError(
            f"{folder} holds more than {_MAX_FOLDER_BYTES >> 20} MiB; read it in parts"
        )
    return [file for file, known in files.items() if known]


def faults(
    variants: Sequence[Variant], tokens: Int[np.ndarray, "game pos"]
) -> Iterator[tuple[int, int, str]]:
    """Each game that no variant allows: its index, its number of legal plies, and what follows."""
    lengths = np.array([variant.replay(tokens).lengths for variant in variants])
    written = ((tokens != PAD) * np.arange(1, tokens.shape[1] + 1)).max(1)
    for game in np.flatnonzero(lengths.max(0) < np.maximum(written, 1)).tolist():
        variant, ply = variants[int(lengths[:, game].argmax())], int(lengths[:, game].max())
        if (token := tokens[game, ply]) == PAD:
            yield game, ply, "padding before the last move" if written[game] else "no moves"
        else:
            move = f"token {token} ({variant.vocab[token]})"
            yield game, ply, _illegal(move, variant, tokens[game, :ply])


def _illegal(move: str, variant: Variant, before: Int[np.ndarray, " pos"]) -> str:
    replay = variant.replay(np.append(before, [variant.token_of_move[-1]] * 2)[None])
    if replay.lengths[0] == len(before) + 2:
        return f"{move} is illegal: the game is over"
    legal = np.flatnonzero(variant.legal_tokens(replay.legal_squares[0, len(before) :])[0])
    side = "White" if len(before) % 2 else "Black"
    return f"{move} is illegal; {side} may play {' '.join(variant.vocab[t] for t in legal)}"


def _attempt(moves: Sequence[str], variants: Sequence[Variant]) -> _Attempt:
    """The first of the variants that gets furthest."""
    index = variants[0].move_index
    known = [index[move] for move in takewhile(index.__contains__, moves[:MAX_PLIES])]
    attempts = []
    for variant in variants:
        tokens, plies = variant.encode(known)
        n_legal = int(variant.replay(tokens[None]).lengths[0])
        attempts.append(_Attempt(variant, tokens, n_legal, int((plies < n_legal).sum())))
    return max(attempts, key=lambda attempt: attempt.n_written)


def _tokens(record: list[Line], variants: Sequence[Variant]) -> Int[np.ndarray, " pos"]:
    if any(line.tokens for line in record):
        return _checked_tokens(record, variants)
    moves: list[str] = []
    places: list[str] = []
    for line in record:
        moves += line.moves
        places += [line.place] * len(line.moves)
        if line.fault:
            break
    played = _attempt(moves, variants)
    ply, at, size = played.n_legal + 1, played.n_written, played.variant.size
    if at == MAX_PLIES < len(moves):
        raise ValueError(f"{places[at]}: a game may have at most {MAX_PLIES} moves")
    if at < len(moves):
        why = f"{moves[at]!r} is no square of the {size}x{size} board"
        if moves[at] in played.variant.move_index:
            why = _illegal(moves[at], played.variant, played.tokens[: played.n_legal])
        count = "" if ply == at + 1 else f" (move {at + 1} as written)"
        raise ValueError(f"{places[at]}, ply {ply}{count}: {why}")
    if line.fault or not moves:
        raise ValueError(f"{line.place}, ply {ply}: {line.fault or 'no moves'}")
    return played.tokens


def _checked_tokens(record: list[Line], variants: Sequence[Variant]) -> Int[np.ndarray, " pos"]:
    numbers = [number for line in record for number in line.tokens]
    places = [line.place for line in record for _ in line.tokens]
    if len(numbers) > MAX_PLIES:
        raise ValueError(f"{places[0]}: a game may have at most {MAX_PLIES} tokens")
    last = len(variants[0].vocab) - 1
    for ply, number in enumerate(numbers):
        if not 0 <= number <= last or number % 1:
            raise ValueError(f"{places[ply]}, ply {ply + 1}: {number:g} is no token (0 to {last})")
    tokens = np.array([numbers], dtype=np.int64)
    for _, ply, why in faults(variants, tokens):
        raise ValueError(f"{places[ply]}, ply {ply + 1}: {why}")
    return tokens[tokens != PAD]


def _records(lines: list[Line], variants: Sequence[Variant]) -> Iterator[list[Line]]:
    """Group lines into games. Where the layout leaves it open, the rules decide."""

    def legal(moves: tuple[str, ...]) -> bool:
        return _attempt(moves, variants).n_written == len(moves)

    votes, moves = 0, tuple[str, ...]()  # for games that run over several lines, less against
    for line in lines[:_LINES_THAT_SHOW_THE_LAYOUT]:
        goes_on = line.opens != "surely" and legal(moves + line.moves)
        if line.opens == "unknown":
            votes += goes_on - legal(line.moves)
        moves = moves + line.moves if goes_on else line.moves

    def opens_a_game(line: Line, moves: tuple[str, ...]) -> bool:
        if line.opens == "surely" or line.tokens:
            return line.opens == "surely"
        if line.opens == "probably" or (line.opens == "unknown" and votes <= 0):
            return legal(line.moves) or not legal(moves + line.moves)
        if not line.moves or not legal(line.moves) or legal(moves + line.moves):
            return False
        return len(line.moves) >= 4 or legal((*moves, "pass", "pass"))  # or the last one is over

    record: list[Line] = []
    for line in lines:
        if not record or opens_a_game(line, moves):
            if record:
                yield record
            record, moves = [], ()
        record.append(line)
        moves = (moves + line.moves)[: MAX_PLIES + 1]
    if record:
        yield record
