import json
import sys
from io import StringIO

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mwi
from mwi.cli import main
from mwi.dialogue.scenes import ASPECTS, SCENES
from mwi.studies.agents.talk import situations_met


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


@pytest.mark.slow
def test_held_out_descriptions_get_states_that_fit_and_random_ones_do_not():
    met = situations_met("test").set_index(["arm", "task"])["value"]
    assert met["task named", "all"] >= 0.8
    assert met["random state"].max() < 0.4


@given(
    st.sampled_from([*SCENES]), st.sampled_from([*ASPECTS]), st.integers(0, 1), st.integers(0, 99)
)
def test_a_designed_state_has_what_was_asked_for_and_the_other_way_changes_side(
    task, aspect, i, seed
):
    scene, value = SCENES[task], ASPECTS[aspect][i]
    seen, dropped = scene.design({aspect: value}, seed)
    assert (scene.situation(seen)[aspect], dropped) == (value, [])
    np.testing.assert_allclose(scene.observed(scene.state(seen)), seen, atol=1e-9)
    if aspect == "side":
        assert scene.situation(scene.other_way(seen, seed)[0])["side"] == ASPECTS["side"][1 - i]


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
