"""A whole training run: progress, snapshots to resume from, and the checkpoint at its end."""

from __future__ import annotations

import json
import os
import shlex
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from mwi.evaluation import METRICS, evaluate
from mwi.store import Format, check_writable
from mwi.train import checkpoint
from mwi.train.recipe import PRESETS, Recipe
from mwi.train.shelf import locate
from mwi.train.tied import TiedGPT
from mwi.train.trainer import Trainer
from mwi.worlds import registry
from mwi.worlds.base import TEST_SEED, World

SNAPSHOT_FILE = "resume.safetensors"
_SNAPSHOT = Format("mwi-training-state", version=1, fields={"run": dict, "seconds": list})
_SECONDS_BETWEEN_SNAPSHOTS = 5
_TEST_GAMES = 1000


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
) -> dict[str, Any]:
    """Train a GPT into the folder `out` and return its card. The same call resumes a stopped run.

    `init` names a checkpoint of the same shape to go on from. `half` stores half precision.
    """
    if preset not in PRESETS:
        raise ValueError(f"unknown preset {preset!r}; use one of {', '.join(PRESETS)}")
    recipe = PRESETS[preset] if steps is None else replace(PRESETS[preset], steps=steps)
    world = registry.world(world) if isinstance(world, str) else world
    out = Path(out).expanduser()
    start = None if init is None else checkpoint.read(locate(init))
    words = [
        "mwi",
        "train",
        world.name,
        "--preset",
        preset,
        "--steps",
        recipe.steps,
        "--seed",
        seed,
    ]
    words += ["--init", init] * (init is not None) + ["--half"] * half
    command = shlex.join(map(str, words))
    check_writable(out / checkpoint.CARD_FILE)
    identity = {
        "world": world.name,
        "seed": seed,
        "recipe": json.loads(json.dumps(asdict(recipe))),
        "init": start and start.card["fingerprint"],
    }
    if (out / checkpoint.CARD_FILE).exists():
        card = checkpoint.read(out).card
        _require_same_run(out, card, identity)
        return card

    trainer = Trainer(recipe, world, seed, _device(device))
    model, tied, seconds = trainer.model, isinstance(trainer.model, TiedGPT), [0.0, 0.0]
    if start is not None:
        if (start.cfg, start.card["tied"]) != (model.cfg, tied):
            raise ValueError(f"cannot go on from {start.cfg}: this run needs {model.cfg}")
        if start.card["seed"] == seed:
            raise ValueError(f"seed {seed} would repeat the games of the first run; use another")
        model.restore(start.weights)
    if (out / SNAPSHOT_FILE).exists():
        state, header = _SNAPSHOT.read_tensors(out / SNAPSHOT_FILE)
        _require_same_run(out, header["run"], identity)
        trainer.load_state(state)
        seconds = header["seconds"]
    elif (out / checkpoint.WEIGHTS_FILE).exists():
        raise ValueError(f"{out} already holds a {checkpoint.WEIGHTS_FILE}; choose another folder")

    seconds = _train(trainer, out / SNAPSHOT_FILE, identity, seconds)

    weights = model.export()
    if half:  # score what is stored
        weights = {name: weight.half().float() for name, weight in weights.items()}
        model.restore(weights)
    n_games = sum(recipe.batch_shape(step, world.n_ctx)[1] for step in range(recipe.steps))
    training = {"games": n_games, "seconds": round(seconds[0]), "cpu_seconds": round(seconds[1])}
    card = {
        **identity,
        "revision": 1 if start is None else start.card["revision"] + 1,
        "command": command,
        "config": asdict(model.cfg),
        "tied": tied,
        "training": {**training, "device": trainer.device.type},
        "metrics": _metrics(model, world),
        "notes": _notes(recipe, tied),
    }
    checkpoint.write(out, weights, card, half=half)
    for leftover in out.glob(f"*{SNAPSHOT_FILE}*"):  # with any draft that a kill left behind
        leftover.unlink()
    return checkpoint.read_card(out)


def _train(
    trainer: Trainer, snapshot: Path, identity: dict[str, Any], seconds: list[float]
) -> list[float]:
    """Run the remaining steps, and return `seconds` of wall and CPU time, with theirs added."""
    wall, cpu = time.monotonic() - seconds[0], time.process_time() - seconds[1]
    due, recent = 0.0, None
    steps = trainer.recipe.steps
    interval = 0.5 if os.isatty(2) else 5
    with tqdm(
        desc=trainer.world.name, total=steps, initial=trainer.steps_done, mininterval=interval
    ) as bar:
        for loss in trainer.steps():
            recent = loss if recent is None else 0.98 * recent + 0.02 * loss
            bar.set_postfix(loss=f"{recent:.4f}", refresh=False)
            bar.update()
            if (now := time.monotonic()) >= due or trainer.steps_done == steps:
                seconds = [now - wall, time.process_time() - cpu]
                _SNAPSHOT.write_tensors(
                    snapshot, trainer.state(), {"run": identity, "seconds": seconds}
                )
                # However large the model, saving takes at most 1% of the time.
                due = now + max(_SECONDS_BETWEEN_SNAPSHOTS, 100 * (time.monotonic() - now))
    return seconds


def _device(name: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(name or accelerator or "cpu")
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(
            f"cannot train on device {name!r}: {str(error).splitlines()[0]}"
        ) from error
    return device


def _require_same_run(out: Path, found: dict[str, Any], wanted: dict[str, Any]) -> None:
    theirs, ours = ({**run["recipe"], **run} for run in (found, wanted))
    for key in ("world", "seed", "init", *wanted["recipe"]):
        if theirs.get(key) != ours[key]:
            raise ValueError(
                f"{out} holds another run, whose {key} is {theirs.get(key)}, not {ours[key]}; "
                "choose another folder, or remove that one"
            )


def _metrics(model: torch.nn.Module, world: World) -> dict[str, Any]:
    result = evaluate(model, world.sample(_TEST_GAMES, TEST_SEED))
    return {
        "games": _TEST_GAMES,
        "seed": TEST_SEED,
        **{name: round(getattr(result, name), 5) for name in METRICS},
        "intervals": {name: [round(x, 5) for x in ends] for name, ends in result.intervals.items()},
    }


def _notes(recipe: Recipe, tied: bool) -> list[str]:
    notes = ["Trained on next-token prediction alone, on fresh games; no board label was used."]
    if tied:
        notes.append("The weights are tied under the board's eight symmetries. This is a prior.")
    if recipe.targets == "exact":
        notes.append("The target is the exact next-token distribution, not one sampled token.")
    if recipe.curriculum_share:
        notes.append(f"The first {recipe.curriculum_share:.0%} of steps saw shorter prefixes.")
    return notes
