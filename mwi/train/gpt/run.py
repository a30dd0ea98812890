"""A whole training run: progress, snapshots to resume from, and the checkpoint at its end."""

from __future__ import annotations

import json
import math
import os
import shlex
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch

from mwi import inputs
from mwi.models import checkpoint
from mwi.models.catalogue import locate
from mwi.store import Format, check_writable
from mwi.train.gpt import distributed, recorded, stages
from mwi.train.gpt.card import describe
from mwi.train.gpt.recipe import Recipe
from mwi.train.gpt.trainer import Trainer, build
from mwi.train.resume import RunFolder, Settings, progress_bar
from mwi.worlds import registry
from mwi.worlds.base import Episodes, World

_SNAPSHOT = Format("mwi-training-state", version=1, fields={"run": dict, "seconds": list})
_DEFAULT_PRESET = "laptop"
_MOST_KEPT = 1000


def train_model(
    world: World | str,
    out: str | os.PathLike[str],
    *,
    preset: str = _DEFAULT_PRESET,
    steps: int | None = None,
    seed: int = 0,
    init: str | os.PathLike[str] | None = None,
    device: str | None = None,
    half: bool = False,
    rate: float = 1.0,
    games: Episodes | None = None,
    recipe: Recipe | None = None,
    test_games: int = 1000,
    keep: int | None = None,
) -> dict[str, Any]:
    """Train a GPT to predict a world's next token, and store it as a checkpoint for `load`.

    No label is used. A snapshot is saved every few seconds, so the same call resumes a run that was
    stopped, and returns at once if it has finished. A folder that holds another run is refused.

    Args:
        world: A `World`, or a world's name.
        out: The folder for the checkpoint.
        preset: The name of a recipe: `"tiny"` takes a minute, `"short"` half an hour and `"laptop"`
            an hour or two, and `"plain"` is an ordinary GPT for a GPU.
        steps: The number of steps, in place of the recipe's.
        seed: Of the first weights and of the games.
        init: Any checkpoint of the same shape and vocabulary, whose weights to go on from. It needs
            a `seed` that none of that model's stages had, or the games would repeat.
        device: Such as `"cpu"` or `"cuda:1"`. The default is a GPU if torch sees one.
        half: Store the weights in half precision. The card then scores the rounded weights.
        rate: A factor on the recipe's learning rates.
        games: Recorded games to train on, in place of fresh ones. A tenth of them are held out.
        recipe: A `Recipe` of your own, in place of `preset`.
        test_games: How many held-out games the card's scores are measured on.
        keep: Store checkpoints at this many steps, from 0 to the last and closer together early
            on, for `over_training`. They go in `out/steps`, and keeping them changes no weight.

    Returns:
        The model's card: a dict of its recipe, its held-out `metrics` and the priors that it has.

    Examples:
        >>> card = mwi.train_model("classic-6x6", "runs/mine", preset="tiny", steps=9, test_games=9)
        >>> mwi.load("runs/mine").card["metrics"] == card["metrics"]
        True

    Guide: [training](training.md).
    """
    world = registry.world(world) if isinstance(world, str) else world
    given, recipe = recipe, _recipe(world, preset, recipe, steps, rate)
    if not isinstance(test_games, int) or test_games < 1:
        raise ValueError(f"test_games is {test_games!r}; it must be a whole number, 1 or more")
    fitted = held_out = None
    if games is not None:
        fitted, held_out = recorded.split(games, world)
        recipe = recorded.fitted_to(recipe, fitted, steps or (given.steps if given else None))
    start = None if init is None else checkpoint.read(locate(init))
    pauses = kept_steps(keep, recipe.steps)[:-1]
    run = {
        "world": world.name,
        "seed": seed,
        "recipe": json.loads(json.dumps(asdict(recipe))),  # as it will read back
        "init": start and start.card["fingerprint"],
    }
    digest = None if games is None else recorded.digest(games)
    optional = {"games": digest, "keep": keep, "definition": world.definition()}
    run |= {key: value for key, value in optional.items() if value is not None}
    folder = RunFolder(out := Path(out).expanduser(), _SNAPSHOT, run, _compared)
    if (out / checkpoint.CARD_FILE).exists():
        card = checkpoint.read(out).card
        folder.require_same_run(card)
        return card
    check_writable(out / checkpoint.CARD_FILE)

    options: dict[str, Any] = {"recipe": given} if given else {"preset": preset}
    options |= {"steps": recipe.steps, "seed": seed, "half": half, "rate": rate, "init": init}
    options |= {} if keep is None else {"keep": keep}
    origin = stages.origin(start, world, seed)
    origin["command"] = _command(world, options, games is not None)

    def store(path: Path, seconds: list[float]) -> None:
        weights = {
            key: w.half().float() if half else w for key, w in trainer.model.export().items()
        }
        as_stored = checkpoint.Checkpoint({"tied": trainer.tied}, trainer.model.cfg, weights)
        scored = build(recipe, world, seed, start=as_stored).to(trainer.device)
        notes = start.card["notes"] if start else []
        card = describe(trainer, scored, held_out, test_games, notes, *seconds)
        checkpoint.write(path, weights, run | origin | card, half=half)

    name = device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
    with ExitStack() as held:
        own_device = held.enter_context(distributed.joined(inputs.usable_device(name, "train")))
        # Bad settings are refused here, before the lock makes a folder.
        trainer = Trainer(recipe, world, seed, own_device, fitted, start=start)
        if distributed.leads():
            held.enter_context(folder.locked())
        if (out / checkpoint.CARD_FILE).exists():  # another process has just finished
            folder.require_same_run(card := checkpoint.read_card(out))
            return card
        seconds = _train(trainer, folder, pauses, store)
        if distributed.leads():
            store(out, seconds)
            folder.remove_snapshot()
    return checkpoint.read_card(out)


def kept_steps(keep: int | None, steps: int) -> list[int]:
    """`keep` different steps from 0 to the last, whose gaps grow at an even pace."""
    if keep is None:
        return []
    most = min(steps + 1, _MOST_KEPT)
    if not isinstance(keep, int) or not 2 <= keep <= most:
        raise ValueError(f"keep is {keep!r}; a run of {steps:,} steps keeps 2 to {most:,} of them")
    return [i + round((steps - keep + 1) * (i / (keep - 1)) ** 2) for i in range(keep)]


def _recipe(
    world: World, preset: str, given: Recipe | None, steps: int | None, rate: float
) -> Recipe:
    if given is not None and not isinstance(given, Recipe):
        raise TypeError(f"recipe takes a mwi.Recipe, not {given!r}; a name goes in preset=")
    if given is not None and preset != _DEFAULT_PRESET:
        raise ValueError(f"give a preset or a recipe; Recipe.preset({preset!r}, ...) changes one")
    if not 0 < rate < math.inf:
        raise ValueError(f"rate is {rate}; it must be positive and finite")
    recipe = given or Recipe.preset(preset, world=world)
    return replace(
        recipe,
        steps=recipe.steps if steps is None else steps,
        muon_rate=rate * recipe.muon_rate,
        adam_rate=rate * recipe.adam_rate,
        targets=recipe.targets if world.has_exact_probs else "sampled",
    )


def _command(world: World, options: dict[str, Any], on_given_games: bool) -> str:
    """A shell command where one can say it all, and otherwise the Python call."""
    init = options["init"] and str(options["init"])
    built_in = registry.is_built_in(world)
    if "recipe" in options or not built_in:
        arguments = [repr(world.name) if built_in else "world", "out"]
        arguments += [f"{key}={value!r}" for key, value in (options | {"init": init}).items()]
        return f"mwi.train_model({', '.join(arguments)}{', games=games' if on_given_games else ''})"
    words = ["mwi", "train", world.name]
    for key in ("preset", "steps", "seed"):
        words += [f"--{key}", str(options[key])]
    if options["half"]:
        words += ["--half"]
    if options["rate"] != 1:
        words += ["--rate", str(options["rate"])]
    if "keep" in options:
        words += ["--keep", str(options["keep"])]
    if on_given_games:
        words += ["--games", "GAMES"]
    return shlex.join([*words, "--init", init] if init else words)


def _compared(run: Settings) -> Settings:
    """A setting that a stored run does not mention had its default."""
    recipe = {field.name: field.default for field in fields(Recipe)} | run["recipe"]
    keys = ("world", "definition", "seed", "init", "games", "keep")
    return {key: run.get(key) for key in keys} | recipe


def _train(
    trainer: Trainer,
    folder: RunFolder,
    pauses: Collection[int],
    store: Callable[[Path, list[float]], None],
) -> list[float]:
    """Take the steps that remain, and return the wall and CPU seconds of all steps and ranks."""
    for kept in checkpoint.kept(folder.path).values():
        folder.require_same_run(checkpoint.read_card(kept))
    seconds = [0.0, 0.0]
    if snapshot := folder.restore():
        trainer.load_state(snapshot[0])
        seconds = snapshot[1]["seconds"]
    elif (folder.path / checkpoint.WEIGHTS_FILE).exists():
        raise ValueError(
            f"{folder.path} already holds a {checkpoint.WEIGHTS_FILE}; choose another folder"
        )

    wall, cpu = time.monotonic() - seconds[0], time.process_time()
    cpu_before = seconds[1]
    steps, leads, recent = trainer.recipe.steps, distributed.leads(), None
    if leads and pauses and not trainer.steps_done:
        store(checkpoint.step_folder(folder.path, 0), seconds)
    with progress_bar(trainer.world.name, steps, trainer.steps_done, disable=not leads) as bar:
        for losses in trainer.steps(pauses):
            for loss in losses:
                recent = loss if recent is None else 0.98 * recent + 0.02 * loss
            bar.set_postfix(loss=f"{recent:.4f}", refresh=False)
            bar.update(len(losses))
            cpu_since = distributed.total(time.process_time() - cpu, trainer.device)
            seconds = [time.monotonic() - wall, cpu_before + cpu_since]
            if leads and trainer.steps_done in pauses:  # before any snapshot that is past it
                store(checkpoint.step_folder(folder.path, trainer.steps_done), seconds)
            if leads and (folder.due or trainer.steps_done == steps):
                folder.save(trainer.state(), seconds=seconds)
    return seconds
