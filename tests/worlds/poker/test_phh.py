import tomllib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pokerkit import HandHistory

import mwi
from mwi.worlds.poker.io import reading

WORLD = mwi.world("holdem")
TABLE = """variant = 'NT'
antes = [0, 0, 0]
blinds_or_straddles = [1, 2, 0]
min_bet = 2
starting_stacks = [90, 200.50, 110]
"""
DEAL = "d dh p1 AsKs, d dh p2 ????, d dh p3 QdQc"
ALL_IN = f"{DEAL}, p3 cbr 7, p1 cbr 90, p2 f, p3 cc"
RUN_OUT = "d db Kh7c2d, d db 3s, d db 9h"


def phh(actions=f"{ALL_IN}, p1 sm -, p3 sm QdQc, {RUN_OUT}", table=TABLE):
    return f"{table}actions = {actions.split(', ')}\n"


def words(hands):
    return [" ".join(WORLD.vocab[token] for token in h.tokens[h.mask]) for h in hands]


@pytest.fixture
def read(tmp_path):
    def read(text, name="hand.phh", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return WORLD.read(tmp_path / name, **options)

    return read


@pytest.mark.slow
def test_every_generated_hand_replays_in_pokerkit_to_the_same_stacks(tmp_path):
    hands = WORLD.sample(3000, seed=2)
    odd_chips = (hands._sources["finishing_stacks"] % 2).any(1) & (hands.tokens == 88).any(1)
    hands = hands[(np.arange(3000) < 400) | odd_chips]
    WORLD.write(hands, tmp_path / "hands.phhs")
    with (tmp_path / "hands.phhs").open("rb") as file:
        histories = list(HandHistory.load_all(file))
    assert len(histories) == len(hands) > 400
    for history in histories:
        *_, state = history
        assert (state.status, state.stacks) == (False, history.finishing_stacks)
    assert words(WORLD.read(tmp_path / "hands.phhs")) == words(hands)  # which inserts nothing


def test_each_seat_sees_its_own_cards_and_shows_come_last(read):
    board = "FLOP Kh 7c 2d TURN 3s RIVER 9h"
    assert words(read(phh(), seat="all")) == [
        f"N3 S50 AT1 As Ks P3 R100 ME ALLIN P2 FOLD P3 CALL {board} SHOW WIN P3 Qd Qc END",
        f"N3 S50 AT3 Qd Qc ME R100 P1 ALLIN P2 FOLD ME CALL {board} SHOW LOSE P1 As Ks END",
    ]
    blind = read(phh(), seat=2)
    assert words(blind) == ["N3 S50 AT2 MUCK MUCK P3 R100 P1 ALLIN ME FOLD END"]
    own = {*WORLD.label_names} - {"revealed_equity"}  # which is of the rivals' real cards
    assert not any(blind.target(name, everywhere=True).mask.any() for name in own)


def test_another_seats_cards_change_nothing_before_the_showdown(read):
    one, other = (words(read(text))[0] for text in (phh(), phh().replace("QdQc", "7h7d")))
    assert one != other
    assert one.split("SHOW")[0] == other.split("SHOW")[0]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        (f"p1 sm AsKs, p3 sm ????, {RUN_OUT}", "9h SHOW P3 MUCK END"),
        (f"{RUN_OUT}, p1 sm AsKs, p3 sm QdQc", "9h SHOW WIN P3 Qd Qc END"),
        ("p1 sm -, p3 sm -, d db Kh7c2d", "P3 CALL FLOP Kh 7c 2d"),
    ],
)
def test_how_a_hand_may_end(read, ending, expected):
    assert words(read(phh(f"{ALL_IN}, {ending}")))[0].endswith(expected)


def test_cards_shown_later_are_known_to_their_own_seat(read):
    late = phh().replace("dh p3 QdQc", "dh p3 ????")
    assert words(read(late, seat=3)) == words(read(phh(), seat=3))


SAVED = {
    "a byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16 with CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "a name in cp1252": lambda text: f"{text}players = ['Zoë', 'b', 'c']".encode("cp1252"),
    "commentary": lambda text: text.replace("'p2 f'", "'', '# hm', ' p2   f #quick'"),
    "a header": lambda text: f"# one hand\n[7]\n{text}time_zone_abbreviation = 'ET'",
    "no deal of unknown cards": lambda text: text.replace("'d dh p2 ????', ", ""),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, way):
    assert words(read(SAVED[way](phh()))) == words(read(phh()))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (phh(f"{DEAL}, p1 cc"), r"action 4 \('p1 cc'\): out of turn: it is p3's"),
        (phh(f"{DEAL}, p3 cc, p1 cc, d db Kh7c2d"), "action 6 .*it is p2's turn"),
        (phh(f"{DEAL}, p3 cbr 3"), "action 4 .*below the minimum"),
        (phh(f"{DEAL}, p3 cbr 500"), "action 4 .*above the maximum"),
        (phh(f"{DEAL}, p3 cbr lots"), "action 4 .*lots"),
        (phh(f"{DEAL}, p3 f, p1 f, p2 cc"), "the hand is over"),
        (phh(f"{DEAL}, p9 f"), "the players are p1 to p3"),
        (phh(f"{DEAL}, p3 sd"), "no such action"),
        (phh().replace("3s", "As"), "action 11 .*As is dealt twice"),
        (phh().replace("sm QdQc", "sm JdJc"), "p3 was dealt QdQc"),
        (phh().replace("Kh7c2d", "Kh7c"), "2 cards where 3 are due"),
        (phh().replace("AsKs", "AsKx"), "'Kx' is no card"),
        (phh().replace("'NT'", "'PO'"), "the variant is 'PO'"),
        (phh().replace("min_bet = 2", ""), "'min_bet' is missing"),
        (phh().replace("[90,", "['90',"), "starting_stacks must be a list of numbers"),
        (phh().replace("[90,", "[1, 2, 3, 4, 90,"), "7 seats"),
        (phh().replace("[0, 0, 0]", "[0]"), "antes must have"),
        (phh(", " * 600), "601 actions"),
        (phh()[:-3], "not PHH"),
        (phh() + "[2]\n" + phh(), "above its first hand's header"),
        ("", "holds no hands"),
    ],
)
def test_a_broken_hand_is_named_with_its_file_and_reason(read, text, message):
    with pytest.raises(ValueError, match=rf"hand\.phh: .*{message}"):
        read(text)


def test_a_folder_is_read_whole_and_invalid_hands_can_be_skipped(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "a.PHH").write_text(phh())
    (tmp_path / "more/b.phhs").write_text(f"[1]\n{phh('p1 f')}\n[2]\n{phh()}")
    (tmp_path / "._a.phh").write_bytes(b"\0\5")
    with pytest.raises(ValueError, match=r"b\.phhs, hand 1: action 1"):
        WORLD.read(tmp_path)
    hands = WORLD.read(tmp_path, skip_invalid=True)
    assert (hands.origins.tolist(), len(hands.skipped)) == (["a.PHH", "more/b.phhs, hand 2"], 1)
    with pytest.raises(ValueError, match="no p4"):
        WORLD.read(tmp_path, seat=4)
    with pytest.raises(ValueError, match="seat is 0"):
        WORLD.read(tmp_path, seat=0)
    with (tmp_path / "huge.phhs").open("wb") as file:
        file.truncate(reading.MAX_BYTES)
    with pytest.raises(ValueError, match="read it in parts"):
        WORLD.read(tmp_path)


def test_a_hand_is_written_as_it_was_read(read, tmp_path):
    text = phh() + "players = [\"a\\nb\", \"'''\", 'Zoë']\ntime = 01:02:03\n_mine = {x = inf}\n"
    WORLD.write(read(text, seat="all"), tmp_path / "out.phh")
    assert tomllib.loads((tmp_path / "out.phh").read_text("utf-8")) == tomllib.loads(text)


def test_what_cannot_be_written_is_refused(tmp_path):
    hands = WORLD.sample(2)
    for games, name, message in [
        (hands, "two.phh", "holds one hand"),
        (hands, "two.txt", "name it .phh"),
        (WORLD.from_tokens(hands.tokens), "two.phhs", "sampled or read"),
    ]:
        with pytest.raises(ValueError, match=message):
            WORLD.write(games, tmp_path / name)
    assert not list(tmp_path.iterdir())


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.integers(0, len(phh())), st.integers(0, 12), st.text("0129.-p ?'fcAs,[]", max_size=3))
def test_a_damaged_hand_is_refused_or_gives_possible_tokens(tmp_path_factory, start, n, noise):
    path = tmp_path_factory.getbasetemp() / "damaged.phhs"
    path.write_text(f"[1]\n{phh()}\n[2]\n{phh()[:start]}{noise}{phh()[start + n :]}")
    try:
        hands = WORLD.read(path, seat="all")
    except ValueError as error:
        hands, reason = None, str(error)
    assert "damaged.phhs" in reason if hands is None else len(WORLD.from_tokens(hands.tokens)) > 2


def test_every_real_no_limit_hand_of_up_to_six_seats_reads(golden, tmp_path):
    hands = WORLD.read(golden / "phh", skip_invalid=True)
    assert [reason.rsplit("/", 1)[1].split(";")[0] for reason in hands.skipped] == [
        "online_posted_blind_nine_seats.phhs, hand 2: the table has 9 seats",
        "wsop_seven_card_stud.phh: the variant is 'F7S', not no-limit hold'em ('NT')",
    ]
    assert len(hands) == 16
    for seat in range(1, 7):
        views = WORLD.read(golden / "phh", skip_invalid=True, seat=seat)
        assert words(WORLD.from_tokens(views.tokens)) == words(views)
    assert words(WORLD.read(golden / "phh/pluribus_showdown_muck.phh"))[0].endswith(
        "WIN P2 MUCK END"
    )
    WORLD.write(hands, tmp_path / "all.phhs")
    assert words(WORLD.read(tmp_path / "all.phhs")) == words(hands)
