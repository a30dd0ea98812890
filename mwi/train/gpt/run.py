"""A whole training run: progress, snapshots to resume from, and the checkpoint at its end."""

from __future__ import annotations

import json
import math
import os
import shlex
import time
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from mwi.models import checkpoint
from mwi.models.catalogue import locate
from mwi.store import Format, check_writable
from mwi.train.gpt import distributed, recorded
from mwi.train.gpt.card import describe
from mwi.train.gpt.recipe import Recipe, preset_for
from mwi.train.gpt.trainer import Trainer
from mwi.worlds import registry
from mwi.worlds.base import Episodes, World

SNAPSHOT_FILE = "resume.safetensors"
_SNAPSHOT = Format("mwi-training-state", version=1, fields={"run": dict, "seconds": list})
_SECONDS_BETWEEN_SNAPSHOTS = 5


def train_model(
    world: World | str,
    out: str | os.PathLike[str],
    *,
    preset: str = "laptop",
    steps: int | None = None,
    seed: int = 0,
    init: str | os.PathLike[str] | None = None,
    device: str | None = None,
    half: bool = False,
    rate: float = 1.0,
    games: Episodes | None = None,
) -> dict[str, Any]:
    """Train a GPT into the folder `out` and return its card. The same call resumes a stopped run.

    `init` names a checkpoint of the same shape to go on from. `half` stores half precision.
    `rate` multiplies the preset's learning rates. `games` replace fresh ones; a tenth are held out.
    """
    world = registry.world(world) if isinstance(world, str) else world
    recipe = preset_for(world.name, preset)
    recipe = recipe if steps is None else replace(recipe, steps=steps)
    if not 0 < rate < math.inf:
        raise ValueError(f"rate is {rate}; it must be positive and finite")
    recipe = replace(recipe, muon_rate=rate * recipe.muon_rate, adam_rate=rate * recipe.adam_rate)
    recipe = recipe if world._is_exact else replace(recipe, targets="sampled")
    fitted = held_out = None
    if games is not None:
        fitted, held_out = recorded.split(games, world)
        recipe = recorded.fitted_to(recipe, fitted, steps)
    out = Path(out).expanduser()
    start = None if init is None else checkpoint.read(locate(init))
    run = {
        "world": world.name,
        "seed": seed,
        "recipe": json.loads(json.dumps(asdict(recipe))),  # as it will read back
        "init": start and start.card["fingerprint"],
    } | ({} if games is None else {"games": recorded.digest(games)})
    if (out / checkpoint.CARD_FILE).exists():
        card = checkpoint.read(out).card
        _require_same_run(out, card, run)
        return card
    check_writable(out / checkpoint.CARD_FILE)

    flags = f"--preset {preset} --steps {recipe.steps} --seed {seed}" + " --half" * half
    flags += f" --rate {rate}" * (rate != 1)
    flags += " --games GAMES" * (games is not None)
    if init is not None:
        flags += f" --init {shlex.quote(str(init))}"
    command = f"mwi train {shlex.quote(world.name)} {flags}"
    if not type(world).__module__.startswith("mwi."):  # the command knows no such world
        init = None if init is None else str(init)
        options = f"{preset=}, steps={recipe.steps}, {seed=}, {init=}, {half=}, {rate=}"
        options += ", games=games" * (games is not None)
        command = f"mwi.train_model(world, out, {options})"
    revision = 1 if start is None else start.card["revision"] + 1

    with distributed.joined(_device(device)) as own_device:
        trainer = Trainer(recipe, world, seed, own_device, fitted)
        if start is not None:
            _go_on_from(start, trainer)
        seconds = _train(trainer, out, run)
        if distributed.leads():
            weights = _as_stored(trainer, half)
            card = {**run, "revision": revision, "command": command}
            earlier = [] if start is None else start.card["notes"]
            card |= describe(trainer, held_out, earlier, *seconds)
            checkpoint.write(out, weights, card, half=half)
            for leftover in out.glob(f"*{SNAPSHOT_FILE}*"):  # with any draft that a kill left
                leftover.unlink()
    return checkpoint.read_card(out)


def _as_stored(trainer: Trainer, half: bool) -> dict[str, torch.Tensor]:
    """Rounding reaches the trainer's model too, so that the card scores what is stored."""
    weights = trainer.model.export()
    if half:
        weights = {name: weight.half().float() for name, weight in weights.items()}
        trainer.model.restore(weights)
    return weights


def _go_on_from(start: checkpoint.Checkpoint, trainer: Trainer) -> None:
    if (start.cfg, start.card["tied"]) != (trainer.model.cfg, trainer.tied):
        raise ValueError(f"cannot go on from {start.cfg}: this run needs {trainer.model.cfg}")
    if start.card["seed"] == trainer.seed:
        raise ValueError(f"seed {trainer.seed} would repeat the games of that run; use another")
    trainer.model.restore(start.weights)


def _train(trainer: Trainer, out: Path, run: dict[str, Any]) -> list[float]:
    """Take the steps that remain, and return the wall and CPU seconds that all of them took."""
    snapshot, seconds = out / SNAPSHOT_FILE, [0.0, 0.0]
    if snapshot.exists():
        state, header = _SNAPSHOT.read_tensors(snapshot)
        _require_same_run(out, header["run"], run)
        trainer.load_state(state)
        seconds = header["seconds"]
    elif (out / checkpoint.WEIGHTS_FILE).exists():
        raise ValueError(f"{out} already holds a {checkpoint.WEIGHTS_FILE}; choose another folder")

    wall, cpu = time.monotonic() - seconds[0], time.process_time() - seconds[1]
    done, steps, due, recent = trainer.steps_done, trainer.recipe.steps, 0.0, None
    title = f"{run['world']}, resuming" if done else run["world"]
    shown = {"mininterval": 1 if os.isatty(2) else 5, "disable": not distributed.leads()}
    with tqdm(desc=title, total=steps, initial=done, **shown) as bar:
        for loss in trainer.steps():
            recent = loss if recent is None else 0.98 * recent + 0.02 * loss
            bar.set_postfix(loss=f"{recent:.4f}", refresh=False)
            bar.update()
            now = time.monotonic()
            if distributed.leads() and (now >= due or trainer.steps_done == steps):
                seconds = [now - wall, time.process_time() - cpu]
                _SNAPSHOT.write_tensors(snapshot, trainer.state(), {"run": run, "seconds": seconds})
                # However large the model, saving takes at most 1% of the time.
                due = now + max(_SECONDS_BETWEEN_SNAPSHOTS, 100 * (time.monotonic() - now))
    return seconds


def _device(name: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(name or accelerator or "cpu")
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"cannot train on device {name!r}: {reason}") from error
    return device


def _require_same_run(out: Path, found: dict[str, Any], wanted: dict[str, Any]) -> None:
    # A setting that a stored run does not mention had its default.
    defaults = {field.name: field.default for field in fields(Recipe)}
    theirs, ours = ({**defaults, **run["recipe"], **run} for run in (found, wanted))
    for key in ("world", "seed", "init", "games", *wanted["recipe"]):
        if theirs.get(key) != ours.get(key):
            raise ValueError(
                f"{out} holds another run, whose {key} is {theirs.get(key)}, not "
                f"{ours.get(key)}; choose another folder, or remove that one"
            )
