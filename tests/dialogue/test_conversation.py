import json
import sys
from io import StringIO

import gymnasium
import numpy as np
import pytest

import mwi
from mwi.cli import main


def chat(**options):
    return mwi.conversation("weimann2004", router="words", **options)


@pytest.fixture(scope="module")
def agent():
    return mwi.load_agent("weimann2004", "CartPole-v1")


def test_the_sentence_chooses_the_state():
    falling, balanced = (
        chat().say(m) for m in ("I am about to fall over", "I am perfectly balanced")
    )
    assert abs(falling.state[2]) > 0.1 > 0.025 > abs(balanced.state[2])
    assert falling.reply != balanced.reply


@pytest.mark.parametrize(
    "message",
    ["the cart is far to the left", "push the cart left", "why?", "hello", "knock out Bmal1"],
)
def test_talk_is_the_first_turn_of_a_conversation(message):
    assert mwi.talk("weimann2004", message, router="words", seed=3) == chat(seed=3).say(message)


def test_a_description_of_no_task_in_particular_stays_with_the_one_at_hand(router):
    for opening in ("the pendulum hangs down", "the car is near the flag", "the pole is upright"):
        talk = mwi.conversation("weimann2004", router=router)
        assert talk.say(opening).task == talk.say("it is moving fast").task
        assert talk.say("the pole leans to the left").task == "CartPole-v1"


def test_a_bare_command_stays_with_the_task_at_hand(router):
    talk = mwi.conversation("weimann2004", router=router)
    talk.say("the pole is upright")
    for message, move in {
        "push it left": "left",
        "go left": "left",
        "don't push it left": "right",
    }.items():
        assert ((turn := talk.say(message)).task, turn.intended) == ("CartPole-v1", move)
    assert talk.say("is it right that Paris is in France?").kind == "small talk"
    assert talk.say("kangaroo, left").task == "ALE/Kangaroo-v5"


@pytest.mark.parametrize(
    "message",
    [
        "the cart has stopped at x = 1",  # x is also one of this speaker's species
        "what happens next if the cart is far to the right?",
        "the pole was knocked down and leans far to the left",
    ],
)
def test_a_description_may_have_the_words_of_a_request(message):
    turn = mwi.talk("lorenz", message, router="words")
    assert (turn.kind, turn.state_from) == ("move", "designed from the message")


def test_it_plays_on_as_gymnasium_does_and_turns_the_state_round(agent):
    talk = chat()
    first = talk.say("the pole is leaning a little to the left")
    env = gymnasium.make("CartPole-v1")
    env.reset(seed=0)
    env.unwrapped.state = seen = np.array(first.state)
    for _ in range(50):
        seen = env.step(agent.act(seen))[0]
    later = talk.say("And then?")
    np.testing.assert_allclose(later.state, seen, atol=1e-6)
    mirrored = talk.say("and if it leans the other way?")
    np.testing.assert_allclose(mirrored.state, -seen, atol=1e-6)
    assert mirrored.action == agent.act(-seen)
    assert [turn.kind for turn in talk.turns] == ["move", "play on", "other way"]


def test_why_gives_each_rates_share_as_the_decoder_has_it(agent):
    talk = chat()
    seen = np.array(talk.say("the pole is about to fall to the right").state, dtype=np.float32)
    answer = talk.say("why did you do that?")
    rates = mwi.activations(agent, np.stack([seen, -seen]), site="rates")[0, :, 0]
    norm, linear = agent.decoder
    slopes = (
        (linear.weight[1] - linear.weight[0]) * norm.weight / (norm.running_var + norm.eps).sqrt()
    )
    parts = (slopes * (agent.scales.read(rates[0]) - agent.scales.read(rates[1]))).detach()
    found = [answer.evidence[name] for name in agent.reservoir.species]
    np.testing.assert_allclose(found, parts / parts.sum(), atol=1e-4)
    assert agent.reservoir.species_names[parts.argmax()] in answer.reply


def test_a_knock_out_is_played_stays_and_is_put_back(agent):
    talk = chat()
    seen = talk.say("the pole is about to fall to the right").state
    turn = talk.say("What if I knock out Bmal1?")
    with mwi.knock_out(agent, "y4"):
        assert turn.evidence["knocked out"] == agent.play(20).returns.mean()
        assert turn.action == agent.act(seen)
    assert (turn.evidence["intact"], talk.knocked_out) == (500, ["y4"])
    talk.say("remove y1 too")
    assert talk.knocked_out == ["y4", "y1"]
    assert "Which one?" in talk.say("knock out the flux capacitor").reply
    assert (talk.say("put it back").kind, talk.knocked_out) == ("restore", [])


@pytest.mark.parametrize("message", ["hello!", "why is the sky blue", "thanks, that was fun"])
def test_small_talk_gets_one_line_with_three_things_to_try(message):
    turn = chat().say(message)
    assert (turn.task, turn.reply.count('"'), "\n" in turn.reply) == (None, 6, False)
    for suggestion in turn.reply.split('"')[1::2]:
        assert chat().say(suggestion).kind != "small talk"


def test_a_question_before_any_move_is_told_so():
    assert "no move yet" in chat().say("why?").reply


def test_the_command_remembers_and_takes_a_knock_out(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", StringIO("I am about to fall over\nwhy?\n"))
    assert main(["talk", "weimann2004", "--router=words", "--json", "--knock-out=Bmal1"]) == 0
    move, why = map(json.loads, capsys.readouterr().out.splitlines())
    assert (move["kind"], why["kind"]) == ("move", "why")
    whole = chat()
    whole.say("I am about to fall over")
    assert why["evidence"] != whole.say("why?").evidence
