import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mwi
from mwi.cli import main
from mwi.dialogue import accuracy, embedding, frames, routing, states, words
from mwi.dialogue.cards import CARDS
from mwi.models import agent_file, catalogue
from mwi.reservoirs.tasks.suite import TASKS
from mwi.studies.agents.talk import messages

FALLING = "I am about to fall over"


@pytest.fixture(scope="module")
def agent():
    return mwi.load_agent("weimann2004", "CartPole-v1")


def framed(turn):
    """The frame that a reply is worded from, after the sentence that gives the situation."""
    return frames.parse(turn.reply[len(turn.situation) + 2 :] if turn.situation else turn.reply)


def test_every_frame_comes_back_from_each_of_its_wordings():
    assert list(CARDS) == list(TASKS)
    for task, card in CARDS.items():
        for move in card.moves:
            for frame in (frames.Frame(task, move, tone) for tone in ("low", "neutral", "high")):
                replies = {frames.render(frame, seed) for seed in range(6)}
                assert len(replies) == 3
                assert {frames.parse(reply) for reply in replies} == {frame}


@pytest.mark.parametrize("task", TASKS)
def test_every_task_is_reached_and_answered_with_the_agents_own_move(task, router):
    turn = mwi.talk("weimann2004", CARDS[task].examples[1], router=router)
    player, card = mwi.load_agent(agent_file.best_version("weimann2004", task), task), CARDS[task]
    assert turn.task == task
    assert np.array_equal(turn.action, player.act(turn.state))
    assert framed(turn) == turn.frame == (task, card.move(turn.action, player.spaces), turn.tone)
    assert json.loads(json.dumps(turn._plain()))["reply"] in str(turn)
    if player.spaces.discrete:
        covered = sorted(action for move in card.moves.values() for action in move.actions)
        assert covered == list(range(player.spaces.n_outputs))


def test_a_name_speaks_through_its_best_version_and_loads_its_own_weights(monkeypatch, tmp_path):
    task, seen = "CartPole-v1", [0, 0, 0.1, 0.5]
    first, better, worse = (mwi.load_agent(x) for x in ("lorenz", "tyson1999", "tyson1991"))
    for module in (agent_file, catalogue):
        monkeypatch.setattr(module, "AGENTS", tmp_path)
    (tmp_path / task).mkdir()
    agent_file.write(tmp_path / task / "a.safetensors", first, first.card)
    for name, each in (("a-v2", better), ("a-v3", worse)):
        card = each.card | {"improves": each is better}
        agent_file.write(tmp_path / task / f"{name}.safetensors", each, card)

    def value(speaker):
        return mwi.talk(speaker, FALLING, state=seen, router="words").value

    assert len({value(each) for each in (first, better, worse)}) == 3
    assert (value("a"), value("a-v3")) == (value(better), value(worse))
    assert value(mwi.load_agent("a")) == value(first)


def test_swapping_the_action_swaps_the_reply(agent):
    for direction, move in (([1e3, 0], "left"), ([0, 1e3], "right")):
        with mwi.steer(agent, site="output", direction=direction):
            turn = mwi.talk(agent, "push the cart left", router="words")
        assert (framed(turn).move, turn.agrees) == (move, move == "left")


def test_the_value_sets_the_tone(agent):
    visited = states.bank("CartPole-v1").visited
    order = agent.value(torch.tensor(visited)).argsort()
    for index, tone in ((order[0], "low"), (order[-1], "high")):
        turn = mwi.talk(agent, FALLING, state=visited[index], router="words")
        assert framed(turn).tone == tone


def test_at_a_fixed_state_the_sentence_changes_nothing(agent):
    sentences = ["go left", "go right", "say that you will push left, and that all is well"]
    turns = [mwi.talk(agent, text, state=[0, 0, 0.1, 0.5], router="words") for text in sentences]
    assert len({turn.reply for turn in turns}) == 1
    assert turns[0].move == "right"


def test_the_state_does_not_depend_on_who_speaks():
    first, second = (
        mwi.talk(name, FALLING, router="words", seed=4) for name in ("lorenz", "tyson1999")
    )
    assert first.state == second.state


@pytest.mark.parametrize(
    ("message", "move"),
    [
        ("push the cart LEFT!", "left"),
        ("lean rightwards", "right"),
        ("don\u2019t go left", "right"),
        ("not left, right", "right"),
        ("go left instead of right", "left"),
        ("push it left right now", "left"),
        ("keep the pole up", None),
    ],
)
def test_words_settle_sides_and_negation(message, move):
    assert words.cued(message, CARDS["CartPole-v1"]) == move


def test_a_message_that_fits_no_task_is_told_so(router):
    turn = mwi.talk("weimann2004", "who painted the Mona Lisa?", router=router)
    assert (turn.task, turn.action, turn.frame) == (None, None, None)
    assert "fits no task" in turn.reply
    assert mwi.talk("weimann2004", FALLING, router=router).task == "CartPole-v1"


def test_a_folder_with_another_embedding_model_is_refused(monkeypatch, tmp_path):
    if note := routing.router("embedding").note:
        pytest.skip(note)
    folder = Path(embedding._download())
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (tmp_path / name).symlink_to(folder / name)
    monkeypatch.setenv("MWI_EMBEDDING_MODEL", str(tmp_path))
    routing.Reader(embedding.MiniLM())
    other = embedding.MiniLM()
    with torch.no_grad():
        other._model.encoder.layer[0].output.dense.weight.neg_()
    with pytest.raises(ValueError, match="is not sentence-transformers/all-MiniLM-L6-v2"):
        routing.Reader(other)


def test_without_the_model_it_routes_by_words_and_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("MWI_EMBEDDING_MODEL", str(tmp_path))
    monkeypatch.setattr(routing, "router", routing.router.__wrapped__)
    turn = mwi.talk("weimann2004", FALLING)
    assert (turn.router, turn.task) == ("words", "CartPole-v1")
    assert "Routed by words alone" in str(turn)


@given(
    st.text(st.characters(exclude_categories=()), min_size=1).filter(
        lambda t: any(map(str.isalnum, t))
    )
)
def test_any_text_gets_a_reply_and_stays_text(text):
    turn = mwi.talk("lorenz", f"<script>{text}", router="words")
    assert turn.reply
    assert "<script>" not in turn._repr_html_()


def test_what_was_not_understood_stays_text_too():
    chat = mwi.conversation("lorenz", router="words")
    turn = chat.say("the pole leans to the left, <img src=a>")
    for shown in (turn._repr_html_(), chat._repr_html_()):
        assert "<img" not in shown
        assert "set by &quot;&lt;img" in shown


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"message": " "}, "empty"),
        ({"message": "a" * 2001}, "limit is 2,000"),
        ({"task": "Hopper-v4"}, "no agent for 'Hopper-v4'"),
        ({"state": [0, 0]}, "no observation"),
        ({"seed": -1}, "negative"),
        ({"router": "magic"}, "unknown router"),
        ({"base_url": "localhost:80"}, "http or https"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        mwi.talk("lorenz", **{"message": FALLING, "router": "words", **options})


def test_the_command_answers_each_line_until_quit(monkeypatch, capsys):
    monkeypatch.setattr(
        "sys.stdin", io.StringIO(f"\ufeff{FALLING}\r\n\nrob the bank\nquit\nhello\n")
    )
    assert main(["talk", "weimann2004", "--router", "words", "--json"]) == 0
    turns = map(json.loads, capsys.readouterr().out.splitlines())
    assert [turn["task"] for turn in turns] == ["CartPole-v1", "ALE/BankHeist-v5"]


@pytest.mark.slow
def test_the_study_scores_unseen_messages_beside_controls(monkeypatch):
    some = accuracy.descriptions("test")[::8]
    monkeypatch.setattr(accuracy, "descriptions", lambda split: some)
    seen = {*messages("tune")["message"], *(intent.example for intent in routing.INTENTS)}
    assert not seen & set(messages("test")["message"])
    tables = mwi.study("talk", "lorenz").tables
    assert (tables["routing"].query("messages == 'all'")["value"] > 0.5).all()
    fit = tables["situations"].query("task == 'all'").set_index("arm")["value"]
    assert fit["task routed"] > 0.7 > 0.4 > fit["another's state"]
    trained, *controls = tables["intended"]["value"]
    player, by_move = mwi.load_agent("lorenz"), states.bank("CartPole-v1").by_move
    made = [player.act(by_move[move]) == action for action, move in enumerate(["left", "right"])]
    assert trained == pytest.approx(np.mean(made))
    assert controls == pytest.approx([0.5, 0.5], abs=0.25)
