"""A probe's fields, to and from one safetensors file."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mwi.store import Format

_FORMAT = Format(
    "mwi-probe", version=3, fields={"site": str, "names": list, "features": list, "model": str}
)
_HEADER = (
    "site",
    "names",
    "features",
    "label",
    "variant",
    "processing",
    "kind",
    "predicts",
    "n_heads",
)
_TENSORS = (
    "weight",
    "bias",
    "mean",
    "counts",
    "margin",
    "hidden_weight",
    "hidden_bias",
    "pattern",
    "_witness",
)
_HALVED = ("weight", "hidden_weight")


def write(path: Path, fields: Mapping[str, Any], *, half: bool) -> None:
    tensors = {name: fields[name] for name in _TENSORS if fields[name] is not None}
    for name in tensors.keys() & _HALVED if half else ():
        tensors[name] = tensors[name].half()
        if not tensors[name].isfinite().all():
            raise ValueError("the probe's weights do not fit half precision; save with half=False")
    header = {name: fields[name] for name in _HEADER}
    _FORMAT.require_replaceable(path)
    _FORMAT.write_tensors(path, tensors, {**header, "model": fields["fingerprint"]})


def read(path: Path) -> dict[str, Any]:
    tensors, header = _FORMAT.read_tensors(path)
    if header["format_version"] == 1:  # ridge on classes, which the other fields default to
        tensors["mean"] = tensors["counts"] / tensors["counts"].double().sum(-1, keepdim=True)
    return {
        **{name: t.float() if name in _HALVED else t for name, t in tensors.items()},
        "label": None,
        "variant": None,
        **{name: header[name] for name in _HEADER if name in header},
        "names": tuple(header["names"]),
        "features": tuple(header["features"]),
        "fingerprint": header["model"],
    }
