"""A user's task in each track, on worlds in which token 0 is no padding."""

import numpy as np
import pandas as pd
import pytest

import mwi
from mwi.scoring.scoreboard import rows, rules_of
from mwi.scoring.tracks import planted, stored

MESS3 = mwi.world("mess3")


def scores(board, metric):
    assert board.df["problem"].tolist() == [""] * len(board.df)
    assert {*rules_of(board.track).BUILT_IN} <= {*board.df["method"]}
    return board.df.query("metric == @metric").set_index("method")["value"]


def swaps(n, **changes):
    games = MESS3.sample(2 * n)
    base, source = games[:n], games[n:]
    data = {"base": base, "source": source, "value": source.labels("belief")[:, -1]}
    data |= {"target": MESS3.next_token_probs(source)[:, -1], "layer": 3, "k": 2}
    return mwi.scoreboard_task("variables", "mess3", **data | changes)


@pytest.mark.slow
def test_circuits():
    rng = np.random.default_rng(0)
    (clean, right), (corrupt, wrong) = (planted.inputs(20, rng) for _ in range(2))
    rows = right != wrong
    data = {"clean": clean, "corrupt": corrupt, "right": right, "wrong": wrong}
    data = {key: values[rows] for key, values in data.items()}
    task = mwi.scoreboard_task("circuits", planted.model(), planted=planted.EDGES, **data)
    board = mwi.scoreboard("circuits", tasks=[task])
    assert scores(board, "auroc")["exact"] > 0.95 > 0.75 > scores(board, "auroc")["random"]
    assert scores(board, "agreement")["exact, on the scoring pairs"] == pytest.approx(1)

    again = mwi.scoreboard("circuits", tasks=[task, "planted"]).df
    assert again["task"].unique().tolist() == ["mine", "planted"]
    assert again["seconds"].tolist()[: len(board.df)] == board.df["seconds"].tolist()


@pytest.mark.slow
def test_variables():
    found = scores(mwi.scoreboard("variables", tasks=swaps(120)), "accuracy")
    assert found[["DAS", "difference of means"]].min() > 0.8
    assert found["random"] < 0.2


@pytest.mark.slow
def test_dictionaries():
    pytest.importorskip("sae_lens")
    world = mwi.world("rrxor")
    games = world.from_tokens(world.sample(300).tokens)  # so that only a certain state counts
    task = mwi.scoreboard_task("dictionaries", "rrxor", games=games, label="state", layer=2)
    found = scores(mwi.scoreboard("dictionaries", tasks=task), "coverage")
    assert found["probe"] > found[["always on", "random", "SAE, untrained model"]].max() + 0.1


def test_no_copy_is_on_both_sides_and_token_0_counts():
    games = MESS3.sample(30)[np.arange(90) % 30]
    task = mwi.scoreboard_task("dictionaries", "mess3", games=games, label="state", layer=0)
    fitting, scoring = (task.split(name)["games"] for name in ("fitting", "scoring"))
    assert len(fitting) + len(scoring) == 90
    assert not {*map(bytes, fitting.tokens)} & {*map(bytes, scoring.tokens)}
    assert fitting.mask.all()
    assert fitting.target("state").mask.all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mwi.scoreboard_task("circuits", "mess3"), "circuits: missing .* 'clean'"),
        (lambda: swaps(3), "8 or more different"),
        (lambda: swaps(20, k=65), "from 1 to 64"),
        (lambda: swaps(20, value=[0, 1]), "value has 2 entries for 20 pairs"),
        (lambda: swaps(20, target=np.ones((20, 2))), r"target is \[pair, vocab\]"),
        (lambda: swaps(20, source=MESS3.sample(5)), "20 and 5 games do not pair"),
        (lambda: swaps(20, changed=False), "no pair's target"),
        (lambda: mwi.scoreboard("circuits", tasks=swaps(20)), "of the track variables"),
        (lambda: mwi.scoreboard("variables", tasks=[swaps(20), swaps(20)]), "two tasks are named"),
    ],
)
def test_a_bad_task_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_explanations():
    shipped = stored.read("explanations")["one line"].split("scoring")
    data = {name: values[:8] for name, values in shipped.items()}
    task = mwi.scoreboard_task("explanations", "classic", **data)
    rules = rules_of("explanations")
    entries = {name: rules.BUILT_IN[name] for name in ("random", "trace")}
    entries["a table"] = stored.Entry(lambda task: pd.DataFrame())
    found = pd.concat([*rows(rules, task, entries)]).set_index(["method", "metric"])
    assert found["value"]["trace", "removed"] > 0.5
    assert found["value"]["random", "removed"] < 0.1
    assert "must return a function" in found["problem"]["a table", "specific"]
