"""The probes that are kept beside a model's weights, or in a file of their own."""

from __future__ import annotations

import os
from pathlib import Path

from mwi.hooks.probes import probe_files
from mwi.hooks.probes.probe import Probe
from mwi.models import checkpoint
from mwi.models.catalogue import file_beside, locate
from mwi.worlds import registry


def probe_path(model: str | os.PathLike[str], label: str, variant: str | None = None) -> Path:
    return file_beside(model, ".".join(filter(None, [label, variant, "probe.safetensors"])))


def load_probe(
    model: str | os.PathLike[str], label: str | None = None, *, variant: str | None = None
) -> Probe:
    """Load a probe that ships with a model, or one that was saved to a file.

    Args:
        model: A shipped model's name, a checkpoint's folder, or `"hf://user/repo"` for such a
            folder on the Hugging Face hub. Without `label`, it is the file that `Probe.save` wrote.
        label: What the probe reads. Every Othello model has `"board"`, and a mixture's also has
            `"posterior"`.
        variant: In a mixture, take the board probe that was fitted on this variant's games alone.

    Returns:
        A `Probe`.

    Examples:
        >>> mwi.load_probe("classic+nomidflip-6x6", "board", variant="nomidflip")
        <linear probe for board at resid_post: 8 layers of 256>

    Guide: [probes](probes.md).
    """
    if label is None:
        if not (path := Path(model).expanduser()).is_file():
            raise FileNotFoundError(f"no file {model}; for a model's probe, name its label too")
        return Probe(**probe_files.read(path))
    card = checkpoint.read_card(locate(model))
    # A world of one variant has one board, whether or not it is asked for by name.
    named, own = registry.find(variant), registry.of_card(card)
    alone = named and own and named.includes_world(own)
    path = probe_path(model, label, None if alone else variant)
    if not path.is_file():
        kept = sorted(file.name.rsplit(".", 2)[0] for file in path.parent.glob("*.probe.*"))
        hint = f", or use one of {', '.join(kept)}" if kept else ""
        raise FileNotFoundError(f"{model} has no {path.name}; fit one with mwi.train_probe{hint}")
    probe = Probe(**probe_files.read(path))
    if probe.fingerprint != card["fingerprint"]:
        raise ValueError(f"{path} was fitted on other weights than those beside it")
    return probe
