"""The public surface as plain data. `python -m tests.surface` records it for a release."""

import inspect
import json
from functools import cache
from pathlib import Path

import torch

import mwi
from mwi.cli import _parser

RELEASES = Path(__file__).parent / "fixtures/surface"
MODEL = Path(__file__).parent / "fixtures/v1/model"


def signature(function):
    """Each parameter's name, how it may be passed, and its default."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def attributes(thing):
    """A method's signature, or None for a value. What other libraries' classes add is left out."""
    foreign = [cls for cls in type(thing).__mro__ if not cls.__module__.startswith("mwi.")]
    theirs = {name for cls in foreign for name in dir(cls)}
    ours = {name for cls in type(thing).__mro__ if cls not in foreign for name in vars(cls)}
    if "traits" not in theirs:  # a widget's own state is private
        ours |= set(dir(thing)) - theirs - set(dir(torch.nn.Module()))
    return {
        name: signature(getattr(thing, name))
        if inspect.isfunction(getattr(type(thing), name, None))
        else None
        for name in sorted(ours)
        if not name.startswith("_")
    }


@cache
def results():
    """One of each kind of thing that the public functions return."""
    model, probe = mwi.load(MODEL), mwi.load_probe(MODEL, "board")
    games = mwi.world("classic-6x6").sample(6)
    short, agent = games.tokens[:2, :3], mwi.load_agent("weimann2004", "CartPole-v1")
    numbers = mwi.Target(games.tokens, games.mask, "numbers")

    def metric(logits):
        return logits[:, -1, 1]

    return {
        **{name: mwi.world(name) for name in ("classic", "classic-61", "holdem")},
        "games": games,
        "hands": mwi.world("holdem").sample(1),
        "target": numbers,
        "evaluate": mwi.evaluate(model, games),
        "probe": probe,
        "probe.score": probe.score(model, games),
        "evaluate_probe": (fitted := mwi.evaluate_probe(model, games, numbers)),
        "evaluate_probe.score": fitted.score,
        "patch": mwi.patch(model, short, short[::-1].copy(), metric, layers=[1]),
        "procrustes": mwi.procrustes(probe, probe),
        "dose_response": mwi.dose_response(
            model, short, metric, direction=torch.ones(64), layer=0, strengths=[1]
        ),
        "score_dictionary": mwi.score_dictionary(model, games, "board", layer=0),
        "score_edits": mwi.score_edits(model, probe, games, n=3),
        "study": mwi.load_study(MODEL.parent / "study.json"),
        "wrap": mwi.wrap(torch.nn.Sequential(torch.nn.Embedding(2, 2)), "0"),
        "explore": mwi.explore(model, games, probe=probe),
        "reservoir": agent.reservoir,
        "agent": agent,
        "agent.play": agent.play(1, steps=2),
        "talk": mwi.talk("weimann2004", "balance the pole", router="words"),
    }


def flags():
    """For each command, every flag and positional argument with what it accepts."""
    (commands,) = _parser()._subparsers._group_actions
    return {
        name: {
            flag: {
                "nargs": action.nargs,
                "default": str(action.default),
                "choices": action.choices and sorted(action.choices),
            }
            for action in parser._actions
            for flag in action.option_strings or [action.dest]
        }
        for name, parser in commands.choices.items()
    }


def describe():
    return {
        "functions": {name: signature(getattr(mwi, name)) for name in mwi.__all__},
        "results": {name: attributes(thing) for name, thing in results().items()},
        "flags": flags(),
    }


if __name__ == "__main__":
    rows = [
        f"{json.dumps(f'{part}/{name}')}: {json.dumps(value)}"
        for part, entries in describe().items()
        for name, value in entries.items()
    ]
    (RELEASES / f"{mwi.__version__}.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")
