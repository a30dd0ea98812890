import math

import gymnasium
import numpy as np
import pytest
import torch

import mwi
from mwi.dialogue import accuracy, designing, routing
from mwi.dialogue.cards import CARDS
from mwi.dialogue.numerals import numerals
from mwi.dialogue.quantities import Wish
from mwi.dialogue.scenes import DESCRIBED, scene
from mwi.dialogue.tagger import Tagger
from mwi.reservoirs.tasks.suite import CLASSIC


def said(message, router="words", **options):
    return mwi.talk("weimann2004", message, router=router, **options)


@pytest.mark.parametrize(
    ("message", "task", "fits"),
    [
        ("the pole stands dead upright", "CartPole-v1", lambda s: abs(s[2]) < 0.01),
        ("the cart is far left but racing right", "CartPole-v1", lambda s: s[0] < -1.5 < 1 < s[1]),
        (
            "the pole leans right while the cart rolls left",
            "CartPole-v1",
            lambda s: s[1] < 0 < s[2],
        ),
        ("the pendulum is spinning clockwise very fast", "Pendulum-v1", lambda s: s[2] < -4),
        ("the pendulum hangs straight down", "Pendulum-v1", lambda s: s[0] < -0.99),
        ("the lower link is folded back", "Acrobot-v1", lambda s: s[2] < -0.9),
        ("the upper link is turning anticlockwise", "Acrobot-v1", lambda s: s[4] > 1),
        ("the car rolls down the left hill", "MountainCarContinuous-v0", lambda s: s[1] > 0 > s[0]),
        ("the hopper's height is low", "Hopper-v4", lambda s: s[0] < 0.85),
    ],
)
def test_the_sentence_decides_the_state(router, message, task, fits):
    for seed in range(2):
        turn = said(message, router, seed=seed)
        assert (turn.task, fits(turn.state), turn.not_understood) == (task, True, ())


@pytest.mark.parametrize("task", DESCRIBED)
def test_every_named_observation_can_be_set_low_high_or_to_a_number(router, task):
    read = routing.router(router).read
    for index, name in enumerate(CARDS[task].fields):
        if name == "gap z":  # it is always 0
            continue
        low, high = (read(f"the {name} is {x}", task).wishes for x in ("low", "high"))
        (quantity,) = low.keys() | high.keys()
        measure = scene(task).quantities[quantity].measure
        assert measure(np.arange(400)) in (index, index - 4 * (name in ("x", "y")))
        assert low[quantity].side < high[quantity].side or low[quantity].size == "small"
        assert high[quantity].size == "large"
        assert read(f"the {name} is -0.05", task).wishes == {quantity: Wish(number=-0.05)}


@pytest.mark.parametrize(
    ("message", "index", "value"),
    [
        ("the pole is tilted ten degrees to the left", 2, -math.radians(10)),
        ("the cart position is 150 cm", 0, 1.5),
        ("cart position 1, cart velocity \u22120.5, pole angle 0.1", 1, -0.5),
        ("the pendulum's angle is 270 degrees", 1, -1),
        ("the car is on the right hill at position 0.3", 0, 0.3),
        ("the car's position is zero", 0, 0),  # and not the valley's floor, which is its centre
    ],
)
def test_a_number_is_met_in_the_observations_own_unit(router, message, index, value):
    assert said(message, router).state[index] == pytest.approx(value, abs=1e-4)


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("x=-.3, v=1e-2", [-0.3, 0.01]),
        ("minus two point five m/s", [-2.5]),
        ("a hundred and eighty degrees", [math.pi]),
        ("theta1 is 3pi/4", [0.75 * math.pi]),
        ("one and a half, or half a metre", [1.5, 0.5]),
        ("a quarter turn", [math.pi / 2]),
        ("60 rpm", [2 * math.pi]),
        ("1e999", []),
    ],
)
def test_numbers_are_read_in_digits_and_in_words(text, found):
    assert [number.value for number in numerals(text)] == pytest.approx(found)


def test_what_was_understood_is_shown_and_what_was_not_is_said(router):
    turn = said("the cart is far to the right and the pole is painted red", router)
    assert turn.understood == {"cart position": "far to the right"}
    assert turn.not_understood == ("the pole is painted red",)
    assert "cart position: far to the right" in str(turn)
    assert 'set by "the pole is painted red"' in str(turn)


def test_an_observation_that_never_varies_is_not_taken_for_another(router):
    turn = mwi.talk(
        "weimann2004", "gap x is 0.1 and gap z is 0.2", task="Reacher-v4", router=router
    )
    assert (turn.understood, turn.not_understood) == ({"gap x": "0.1"}, ("gap z is 0.2",))


def test_a_value_that_no_state_has_is_said_and_not_clipped(router):
    turn = said("the cart position is 40 and the pole angle is 0.1", router)
    assert turn.understood == {"pole angle": "0.1"}
    assert abs(turn.state[0]) < 0.1
    assert '"cart position: 40"' in turn.notes[0]


@pytest.mark.parametrize("message", ["push the cart left", "turn the pendulum clockwise"])
def test_a_command_is_no_description(router, message):
    turn = said(message, router)
    assert (turn.understood, turn.intended) == ({}, message.split()[-1])


@pytest.mark.parametrize("task", DESCRIBED)
def test_each_quantity_is_designed_as_asked(task):
    for seed, (name, quantity) in enumerate(scene(task).quantities.items()):
        wish = Wish((-1) ** seed if quantity.signed else 0, ("small", "medium")[seed // 2 % 2])
        seen, _, refused = designing.design(scene(task), {name: wish}, seed)
        assert (quantity.found(seen)[:2], refused) == ((wish.side or 1, wish.size), {})


@pytest.mark.parametrize("task", CLASSIC)
def test_a_designed_observation_is_one_that_gymnasium_gives(task):
    env = gymnasium.make(task).unwrapped
    wishes = dict.fromkeys(CARDS[task].fields, Wish(1, "medium"))
    seen = designing.design(scene(task), wishes, 0).seen
    assert env.observation_space.contains(seen.astype(np.float32))
    env.state = scene(task).state(seen)
    observe = getattr(env, "_get_obs", None) or getattr(env, "_get_ob", lambda: env.state)
    np.testing.assert_allclose(observe(), seen, atol=1e-6)


def test_wishes_that_cannot_both_hold_keep_the_first():
    wishes = {"cos": Wish(number=0.9), "sin": Wish(number=0.9), "spin": Wish(number=2.0)}
    seen, granted, refused = designing.design(scene("Pendulum-v1"), wishes, 0)
    assert ([*granted], [*refused]) == (["cos", "spin"], ["sin"])
    np.testing.assert_allclose([seen[0], seen[2]], [0.9, 2], atol=1e-5)


def test_the_ball_is_never_put_in_the_wall():
    maze, middle = scene("PointMaze_UMaze-v3"), {"ball y": Wish(number=0.0)}
    assert designing.design(maze, middle, 0).seen[0] > 0.6
    assert [*designing.design(maze, middle | {"ball x": Wish(-1)}, 0).refused] == ["ball x"]


@pytest.mark.parametrize("task", ["MountainCarContinuous-v0", "PointMaze_UMaze-v3"])
def test_the_other_way_changes_side_where_there_is_no_mirror_image(task):
    name, quantity = next(iter(scene(task).quantities.items()))
    seen = designing.design(scene(task), {name: Wish(-1, "medium")}, 0).seen
    assert quantity.found(designing.other_way(scene(task), seen, 0)).side == 1


@pytest.mark.parametrize("name", routing.ROUTERS)
def test_the_taggers_know_todays_quantities_and_draw_no_random_numbers(name):
    before = torch.get_rng_state()
    assert Tagger.load(name).quantities == {task: [*scene(task).quantities] for task in DESCRIBED}
    assert torch.equal(before, torch.get_rng_state())


def test_the_held_out_descriptions_are_new_and_speak_of_every_classic_observation():
    tune, test = map(accuracy.descriptions, ("tune", "test"))
    assert not set(tune["message"].str.lower()) & set(test["message"].str.lower())
    for task in CLASSIC:
        checks = test["check"][test["task"] == task]
        assert all(checks.str.contains(name.replace(" ", "_")).any() for name in CARDS[task].fields)
    check = "cart_position < -1 and abs(pole_angle) < 0.1"
    found = [accuracy.fits("CartPole-v1", check, [-2, 0, x, 0]) for x in (0, 0.2)]
    assert found == [True, False]
