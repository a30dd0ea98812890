import gzip
import io
import json
import random
import struct

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mwi
from tests import oracle

CLASSIC = mwi.world("classic")


def finished_game(seed):
    """Played to its real end, as tournament games are, so it can outgrow 60 plies."""
    rng, game, moves = random.Random(seed), oracle.Game(), []
    while moves[-2:] != ["pass", "pass"]:
        moves.append(rng.choice(game.legal()))
        game.play(moves[-1])
    return moves[:-2]


WITH_PASSES = [game for game in map(finished_game, range(12)) if "pass" in game]
GAMES = [WITH_PASSES[0], finished_game(20)[:17], WITH_PASSES[1]]
WRITTEN = [[move for move in game if move != "pass"] for game in GAMES]
TOKENS = [oracle.tokens(game) for game in GAMES]
PADDED = np.array([row + [0] * (max(map(len, TOKENS)) - len(row)) for row in TOKENS])


def each(write, between="\n", games=WRITTEN):
    return between.join(map(write, games)) + "\n"


def numbered(moves, between, step=1):
    pairs = (" ".join(moves[i : i + 2]) for i in range(0, len(moves), 2))
    return between.join(f"{1 + step * n}. {pair}" for n, pair in enumerate(pairs))


def pgn(moves, step=1):
    tags = '[Event "Café [A1] c3"]\n[Date "2024"]\n[Black "Ö"]\n[Result "33-31"]\n'
    return tags + numbered(moves, "\n", step).upper() + " 33-31"


def wthor(games, count=None):
    data = struct.pack("<4BIHH4B", 20, 24, 1, 1, count or len(games), 0, 2024, 8, 0, 22, 0)
    for moves in games:
        codes = bytes(10 * int(move[1]) + "abcdefgh".index(move[0]) + 1 for move in moves)
        data += struct.pack("<3H2B", 1, 2, 3, 33, 33) + codes.ljust(60, b"\0")
    return data


def saved(save, *args, **kwargs):
    save(buffer := io.BytesIO(), *args, **kwargs)
    return buffer.getvalue()


PLAIN = each("".join)
TABLE = pd.DataFrame({"id": ["g1", "g2", "g3"], "Black": "Å, b", "Game moves": PLAIN.split()})
LONG = [(i, n, move) for i, game in enumerate(WRITTEN) for n, move in enumerate(game)]
FILES = {
    "plain.txt": PLAIN,
    "upper.txt": PLAIN.upper(),
    "spaces.txt": each(" ".join),
    "commas.txt": each(", ".join),
    "hyphens.txt": each("-".join),
    "no-break-spaces.txt": each("\u00a0".join),
    "numbered.txt": each(lambda game: numbered(game, " ")),
    "every-move-numbered.txt": each(lambda g: "".join(f"{n}.{m}" for n, m in enumerate(g, 1))),
    "numbered-games.txt": "".join(f"{n}. {game}\n" for n, game in enumerate(PLAIN.split(), 1)),
    "labelled-games.txt": "".join(f"Game {n}: {game}\n" for n, game in enumerate(PLAIN.split())),
    "hash-numbers.txt": "".join(f"#{n} {game}\n" for n, game in enumerate(PLAIN.split(), 1)),
    "hash-labels.txt": "".join(f"Game #{n}: {game}\n" for n, game in enumerate(PLAIN.split())),
    "a-move-a-line.txt": each("\n".join, "\n\n"),
    "a-pair-a-line.txt": each(lambda game: numbered(game, "\n")),
    "wrapped.txt": each(lambda g: "\n".join("".join(g[i : i + 10]) for i in range(0, len(g), 10))),
    "scores.txt": each(lambda game: "".join(game) + "  40-24"),
    "passes.txt": each(" ".join, games=GAMES),
    "pa.txt": each("".join, games=GAMES).replace("pass", "PA"),
    "ps.txt": each(",".join, games=GAMES).replace("pass", "ps"),
    "dashes.txt": each("".join, games=GAMES).replace("pass", "--"),
    "title.txt": "World Championship 2024, Q3: finals\n=====\n\n" + each("".join, "\n\n\n"),
    "year.txt": "2024\n" + PLAIN,
    "headings.txt": each(lambda game: "Round 4\n" + "".join(game) + " # a comment, c3"),
    "windows.txt": ("\ufeff" + PLAIN.replace("\n", "\r\n")).encode(),
    "old-mac.txt": PLAIN.replace("\n", "\r").encode(),
    "wide.txt": PLAIN.encode("utf-16"),
    "packed.txt.gz": gzip.compress(PLAIN.encode()),
    "games.pgn": each(pgn, "\n\n"),
    "odd-numbers.pgn": each(lambda game: pgn(game, step=2), "\n\n"),
    "latin-1.pgn": each(pgn).encode("latin-1"),
    "annotated.pgn": each(pgn, "\n\n").replace("\n3. ", " {a1 is\nbad} (2. a1 b2) $1 ; h8\n3. "),
    "GAMES.WTB": wthor(WRITTEN),
    "named.csv": TABLE.to_csv(),
    "excel.csv": ("sep=;\nMy games;;\n;;\n" + TABLE.to_csv(sep=";", index=False) + ";;\n").encode(
        "cp1252"
    ),
    "tabs.txt": TABLE.to_csv(sep="\t"),
    "no-header.csv": TABLE.to_csv(header=False),
    "other-header.csv": TABLE.rename(columns={"Game moves": "Züge"}).to_csv(),
    "one-column.csv": "moves\n" + PLAIN,
    "unquoted.csv": "id,moves\n" + each(lambda game: "7," + ",".join(game)),
    "cells.csv": each(",".join),
    "cells-with-header.csv": pd.DataFrame(map(pd.Series, WRITTEN)).add_prefix("move_").to_csv(),
    "long.csv": pd.DataFrame(LONG, columns=["game_id", "ply", "move"]).to_csv(index=False),
    "tokens.csv": pd.DataFrame(PADDED).to_csv(),
    "ragged-tokens.csv": pd.DataFrame(map(pd.Series, TOKENS)).to_csv(index=False),
    "token-lists.csv": pd.DataFrame({"tokens": TOKENS}).to_csv(),
    "tokens.txt": saved(np.savetxt, PADDED),
    "tokens.npy": saved(np.save, PADDED.astype(np.int32)),
    "tokens.npz": saved(np.savez_compressed, tokens=PADDED, other=[1]),
    "tokens.json": json.dumps(TOKENS),
    "quoted-tokens.json": json.dumps(PADDED.astype(str).tolist()),
    "opening-first.csv": "name,sequence,moves\n"
    + each(lambda g: f"x,{''.join(g[:4])},{''.join(g)}"),
    "count.csv": "black,moves,record\n" + each(lambda g: f"a,{len(g)},{''.join(g)}"),
    "row-ids.csv": pd.DataFrame(LONG, columns=["game_id", "ply", "move"]).to_csv(index_label="id"),
    "count.jsonl": each(lambda g: json.dumps({"moves": 20, "transcript": "".join(g)})),
    "dashes-1252.txt": each("\u2013".join).encode("cp1252"),
    "wide-no-mark.txt": PLAIN.encode("utf-16-le"),
    "games.ggf": each(
        lambda g: "(;GM[Othello]PB[b]TY[8]" + "".join(f"B[{m[:2]}//0.1]" for m in g) + ";)",
        games=GAMES,
    ),
    "moves.json": json.dumps({"games": PLAIN.split()}),
    "moves.jsonl": each(lambda game: json.dumps({"moves": game}), games=GAMES),
}


def read(folder, name, content, world=CLASSIC, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return world.read(folder / name, **options)


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_games(tmp_path, name):
    games = read(tmp_path, name, FILES[name])
    np.testing.assert_array_equal(games.tokens, PADDED)
    np.testing.assert_array_equal(games.mask, PADDED != 0)
    assert games.tokens.shape[1] > 60


@given(st.randoms(use_true_random=True), st.sampled_from(oracle.VARIANTS), st.sampled_from([6, 8]))
def test_a_game_a_line_in_any_mix_of_styles(tmp_path_factory, rng, variant, size):
    lines, expected = [], []
    for _ in range(rng.randint(1, 4)):
        moves = oracle.random_game(rng, variant, size)[: rng.randint(8, 60)]
        while moves[-1] == "pass":
            moves.pop()
        words = [rng.choice(["pass", "PA", "ps", "--", ""]) if m == "pass" else m for m in moves]
        between = rng.choice(["", " ", ",", ", ", "\t", ";"])
        lines += [
            between.join(rng.choice([w, w.upper()]) for w in words),
            *[" "] * rng.randint(0, 1),
        ]
        expected.append(oracle.tokens(moves, variant, size))
    world = mwi.world(variant + "-6x6" * (size == 6))
    games = read(tmp_path_factory.mktemp("games"), "g.txt", "\r\n".join(lines), world)
    assert [game.tokens[game.mask].tolist() for game in games] == expected


@given(st.sampled_from(sorted(FILES)), st.randoms(use_true_random=True))
def test_a_damaged_file_gives_legal_games_or_an_error_that_names_it(tmp_path_factory, name, rng):
    data = bytearray(FILES[name] if isinstance(FILES[name], bytes) else FILES[name].encode())
    start = rng.randrange(len(data))
    data[start : start + rng.choice([0, 1, 9, 999])] = rng.randbytes(rng.randint(0, 3))
    try:
        games = read(tmp_path_factory.mktemp("games"), name, bytes(data))
    except ValueError as error:
        assert name in str(error)  # noqa: PT017
    else:
        assert all(
            sum(p) == 1
            for p, _ in oracle.beliefs(games.tokens[0, games.mask[0]], {"classic": 1}, 8)
        )


def test_real_tournament_games(golden):
    games = CLASSIC.read(golden / "othello_real_games.txt")
    passes = games.tokens == 65
    assert (len(games), games.mask.sum() - passes.sum()) == (30, 1792)
    assert (passes.any(1).sum(), passes.sum()) == (18, 43)


def test_a_mixture_reads_a_game_that_only_one_of_its_variants_allows(tmp_path):
    games = read(tmp_path, "g.txt", "d3c3b3d2d1a3", mwi.world("classic+nomidflip"))
    assert games.labels("variant").tolist() == [[1] * 6]


BAD = [
    ("g.txt", "Title\n\nf5d6c3\nf5d6a1c3\n", "line 4, ply 3: a1 is illegal; Black may play c3 c4"),
    ("g.txt", "f5d6c3\na1d6\n", "line 2, ply 1: a1 is illegal"),
    ("g.txt", "f5d6c3\nf5 pass\n", "line 2, ply 2: pass is illegal; White"),
    ("g.txt", "f5d6c3\nf5 d6 i9\n", "line 2, ply 3: 'i9' is no square of the 8x8 board"),
    ("g.txt", "f5d6c3\nf5 d6 c33 d3\n", "line 2, ply 3: cannot read 'c33'"),
    ("g.txt", "f5d6c3\nnot a game\n", "line 2, ply 1: cannot read 'not'"),
    ("g.txt", "xf5d6c3d3\nf5d6c3\n", "line 1, ply 1: cannot read 'xf5d6c3d3'"),
    (
        "g.txt",
        f"f5d6c3\n{PLAIN.split()[0]}a1",
        rf"line 2, ply {len(GAMES[0]) + 1} \(move 61 .* over",
    ),
    ("g.txt", "38 44 19\n38 44 99\n", r"line 2, ply 3: 99 is no token \(0 to 65\)"),
    ("g.txt", "38 44 19\n38 44 1\n", r"line 2, ply 3: token 1 \(a1\) is illegal"),
    (
        "g.pgn",
        '[Event "a"]\n1. F5 D6\n2. C3 A1\n3. C4\n\n[Event "b"]\n1. F5 D6\n2. C3',
        "line 3, ply 4",
    ),
    ("g.csv", "id,moves\n1,f5d6c3\n2,f5f5\n", "line 3, ply 2: f5 is illegal"),
    ("g.txt", "f5d6c3\n\nhttps://example.org/?moves=f5d6c3d3\n", "line 3, ply 1: its moves follow"),
    ("g.csv", "id,moves\n1,f5d6c3\n2,\n", "line 3, ply 1: no moves"),
    ("g.wtb", wthor([["f5", "d6", "c3"], ["f5", "h8"]]), "game 2, ply 2: h8 is illegal"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=[case[2] for case in BAD])
def test_a_bad_game_is_named_or_skipped_and_counted(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}, {message}") as caught:
        read(tmp_path, name, content)
    games = read(tmp_path, name, content, skip_invalid=True)
    assert games.tokens.tolist() == [[38, 44, 19]]
    assert games.skipped == (str(caught.value),)


BAD_FILES = {
    "empty": ("g.txt", "", "holds no games"),
    "prose": ("g.txt", "Just a title\n", "holds no games"),
    "no valid game": ("g.txt", "a1a2\n", "no valid game"),
    "too long": ("g.txt", PLAIN.split()[0] + " pass" * 300, "at most 256 moves"),
    "spreadsheet": ("g.xlsx", b"PK\3\4\0\0", "not text"),
    "cut wtb": ("g.wtb", wthor(WRITTEN)[:-9], "counts 3 games"),
    "overcounted wtb": ("g.wtb", wthor(WRITTEN, count=2**31), "counts 2147483648 games"),
    "objects": ("g.npy", saved(np.save, np.array([{}], dtype=object)), "array of numbers"),
    "three axes": ("g.npy", saved(np.save, np.zeros((2, 2, 2))), r"shape \(2, 2, 2\)"),
    "sgf": ("g.sgf", "(;GM[2]SZ[8];B[fe];W[df])", "SGF"),
    "games in a row": ("g.csv", ",".join(PLAIN.split()), "columns 1, 2, 3 hold different moves"),
    "two columns": ("g.csv", "moves,replay\nf5d6c3,f5f6e6\n", "'moves', 'replay' .* column="),
    "two keys": ("g.json", '[{"moves": 20, "record": "f5d6c3"}]', "'record' holds moves"),
    "cut json": ("g.json", "[[38,\n44", "line 2"),
    "gzip bomb": ("g.txt.gz", gzip.compress(b" " * 2**25 + b"f5", 1), "more than 32 MiB"),
    "too many lines": ("g.txt", "f5\n" * 1_000_001, "more than 1,000,000 lines"),
}


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_refused_even_when_skipping(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message) as caught:
        read(tmp_path, name, content, skip_invalid=True)
    assert name in str(caught.value)


@pytest.mark.parametrize("column", ["replay", 2])
def test_a_column_is_chosen_by_name_or_by_number(tmp_path, column):
    games = read(tmp_path, "g.csv", "moves,replay\nf5f6e6,f5d6c3\n", column=column)
    assert games.tokens.tolist() == [[38, 44, 19]]


def test_a_comment_that_holds_a_game_is_not_dropped_in_silence(tmp_path):
    with pytest.warns(UserWarning, match="1 comments hold moves.*line 2"):
        assert len(read(tmp_path, "g.txt", "f5d6c3\n# f5 d6 c3 d3\n")) == 1


def test_a_folder_is_read_from_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "club/2024").mkdir(parents=True)
    for name in ("club/a.txt", "club/2024/b.txt", "club/.hidden.txt", "club/notes.docx"):
        (tmp_path / name).write_text("f5d6c3")
    with pytest.warns(UserWarning, match="notes.docx"):
        assert CLASSIC.read("~/club").origins.tolist() == ["2024/b.txt, line 1", "a.txt, line 1"]


@pytest.mark.parametrize("given", ["f5 d6 c3", "1. F5 D6 2. C3", ["f5d6c3"], ["f5", "d6", "c3"]])
def test_from_tokens_takes_a_transcript(given):
    assert CLASSIC.from_tokens(given).tokens.tolist() == [[38, 44, 19]]
    assert len(mwi.world("classic-61").from_tokens(given).tokens[0]) == 3
