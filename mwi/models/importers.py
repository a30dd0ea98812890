"""Other people's models, from the state dicts of minGPT, nanoGPT and TransformerLens."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from einops import rearrange
from safetensors.torch import load_file
from torch import Tensor

from mwi.choices import require_one_of
from mwi.models.checkpoint import WEIGHTS_FILE, Checkpoint
from mwi.models.config import ACTIVATIONS, NORMS, Config
from mwi.store import fingerprint
from mwi.worlds import registry

_SUFFIXES = (".ckpt", ".pth", ".pt", ".bin", ".safetensors")
_MAX_BYTES = 2**31
_BUFFERS = (".attn.mask", ".attn.IGNORE", ".attn.bias")
_USUAL_HEADS = 8
_PUBLISHED_SHAPE = (8, 8, 512, 2048, 59)
"""The layers, heads, width, neurons and context of Othello-GPT and of MetaOthello's models."""

_FROM_NANOGPT = {
    r"^transformer\.": "",
    r"^h\.": "blocks.",
    r"^wte\.": "tok_emb.",
    r"^wpe\.weight": "pos_emb",
    r"^lm_head": "head",
    r"ln_(\d)": r"ln\1",
    r"attn\.c_proj": "attn.proj",
    r"mlp\.c_fc": "mlp.0",
    r"mlp\.c_proj": "mlp.2",
}
_FROM_MINGPT = {
    "tok_emb.weight": ("embed.W_E", "vocab d -> vocab d"),
    "pos_emb": ("pos_embed.W_pos", "1 pos d -> pos d"),
    "head.weight": ("unembed.W_U", "vocab d -> d vocab"),
    "attn.proj.weight": ("attn.W_O", "d (head c) -> head c d"),
    "attn.proj.bias": ("attn.b_O", "d -> d"),
    "mlp.0.weight": ("mlp.W_in", "n d -> d n"),
    "mlp.0.bias": ("mlp.b_in", "n -> n"),
    "mlp.2.weight": ("mlp.W_out", "d n -> n d"),
    "mlp.2.bias": ("mlp.b_out", "d -> d"),
}
for _theirs, _ours in {"ln1": "ln1", "ln2": "ln2", "ln_f": "ln_final"}.items():
    _FROM_MINGPT[f"{_theirs}.weight"] = (f"{_ours}.w", "d -> d")
    _FROM_MINGPT[f"{_theirs}.bias"] = (f"{_ours}.b", "d -> d")
for _theirs, _ours in {"query": "Q", "key": "K", "value": "V"}.items():
    _FROM_MINGPT[f"attn.{_theirs}.weight"] = (f"attn.W_{_ours}", "(head c) d -> head d c")
    _FROM_MINGPT[f"attn.{_theirs}.bias"] = (f"attn.b_{_ours}", "(head c) -> head c")


def is_foreign(model: str | os.PathLike[str]) -> bool:
    """Whether this is a file to import, as against a name or one of mwi's checkpoints."""
    path = Path(model).expanduser()
    return path.is_file() and path.suffix.lower() in _SUFFIXES and path.name != WEIGHTS_FILE


class Told(NamedTuple):
    """What the user says of a file, which does not record it."""

    world: str | None = None
    n_heads: int | None = None
    act_fn: str | None = None
    normalization_type: str | None = None


def read(model: str | os.PathLike[str], told: Told) -> tuple[Checkpoint, bool]:
    """Also whether anything was assumed, which the model must then confirm by legal play."""
    path = Path(model).expanduser()
    weights, recorded = _tensors(path)
    if is_nanogpt := "transformer.wte.weight" in weights:
        weights = _from_nanogpt(weights)
    is_mingpt, stored_heads = "tok_emb.weight" in weights, recorded.get("n_head")
    heads = stored_heads or (_USUAL_HEADS if told.n_heads is None else told.n_heads)
    if is_mingpt:
        weights = _from_mingpt(path, weights, heads, "nanoGPT" if is_nanogpt else "minGPT")
    cfg = _config(path, weights, told)
    if told.n_heads not in (None, cfg.n_heads):
        raise ValueError(f"{path} has {cfg.n_heads} heads, not {told.n_heads}")
    card: dict[str, Any] = {"config": asdict(cfg), "fingerprint": fingerprint(weights)}
    if name := told.world or _guess_world(path, cfg):
        if len((known := registry.world(name)).vocab) != cfg.d_vocab:
            raise ValueError(f"{path} has {cfg.d_vocab} tokens, and {name} has {len(known.vocab)}")
        card["world"] = known.name

    # The code of minGPT and nanoGPT fixes all but the heads. TransformerLens's fixes little.
    untold = {
        "n_heads=": is_mingpt and not (told.n_heads or stored_heads),
        f"act_fn= (one of {', '.join(ACTIVATIONS)})": not (is_mingpt or told.act_fn),
        "normalization_type= (LNPre or RMSPre)": not (
            cfg.normalization_type == "LN" or told.normalization_type
        ),
    }
    missing = " and ".join(option for option, lacking in untold.items() if lacking)
    shape = (cfg.n_layers, cfg.n_heads, cfg.d_model, cfg.d_mlp, cfg.n_ctx)
    if missing and not (shape == _PUBLISHED_SHAPE and "world" in card):
        raise ValueError(f"{path} does not record all of its architecture; pass {missing}")
    return Checkpoint({**card, "notes": [f"Imported from {path.name}."]}, cfg, weights), bool(
        missing
    )


def _tensors(path: Path) -> tuple[dict[str, Tensor], Mapping[str, Any]]:
    """The weights, and the settings that nanoGPT stores beside them."""
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path} is over the limit of 2 GB for an imported model")
    try:
        if path.suffix.lower() == ".safetensors":
            state: Any = load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises half a dozen kinds, by where a file goes wrong
        raise ValueError(
            f"{path} is damaged, or holds more than tensors; mwi never unpickles other objects. "
            "Save model.state_dict() alone"
        ) from error
    recorded = state.get("model_args") if isinstance(state, Mapping) else None
    for key in ("state_dict", "model_state_dict", "model"):
        state = state.get(key, state) if isinstance(state, Mapping) else state
    if not isinstance(state, Mapping) or not all(isinstance(t, Tensor) for t in state.values()):
        raise ValueError(f"{path} is not a state dict, which maps names to tensors")
    # DataParallel and torch.compile each put a prefix on the names.
    named = {re.sub(r"^(module\.|_orig_mod\.)+", "", str(name)): t for name, t in state.items()}
    weights = {name: t.detach().float() for name, t in named.items() if not name.endswith(_BUFFERS)}
    return weights, recorded if isinstance(recorded, Mapping) else {}


def _from_nanogpt(theirs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Under minGPT's names. nanoGPT may leave out every bias, and ties its two token tables."""
    found = {"head.weight": theirs["transformer.wte.weight"]}
    for name, tensor in theirs.items():
        for old, new in _FROM_NANOGPT.items():
            name = re.sub(old, new, name)
        if ".c_attn." in name:
            parts = zip(("query", "key", "value"), tensor.tensor_split(3), strict=True)
            found |= {name.replace("c_attn", part): each for part, each in parts}
        else:
            found[name] = tensor[None] if name == "pos_emb" else tensor
    for name in [x for x in found if x.endswith(".weight") and x.startswith(("blocks", "ln_f"))]:
        found.setdefault(name.removesuffix("weight") + "bias", torch.zeros(len(found[name])))
    return found


def _from_mingpt(
    path: Path, theirs: Mapping[str, Tensor], n_heads: int, kind: str
) -> dict[str, Tensor]:
    ours = {}
    for name, tensor in theirs.items():
        block, key = re.findall(r"^(blocks\.\d+\.)?(.*)", name)[0]
        if key not in _FROM_MINGPT:
            raise ValueError(f"{path} has a tensor {name!r}, which {kind} does not")
        new, pattern = _FROM_MINGPT[key]
        try:
            sizes = {"head": n_heads} if "head" in pattern else {}
            ours[block + new] = rearrange(tensor, pattern, **sizes).contiguous()
        except (RuntimeError, ZeroDivisionError):
            shape = [*tensor.shape]
            raise ValueError(
                f"{path}: {name} of shape {shape} does not fit {n_heads} heads"
            ) from None
    return ours | {"unembed.b_U": torch.zeros(len(theirs["tok_emb.weight"]))}


def _config(path: Path, weights: Mapping[str, Tensor], told: Told) -> Config:
    require_one_of(told.act_fn or "gelu", ACTIVATIONS, "act_fn")
    require_one_of(told.normalization_type or "LN", NORMS, "normalization_type")
    try:
        n_heads, d_model, _ = weights["blocks.0.attn.W_Q"].shape
        cfg = Config(
            n_layers=sum(name.endswith(".attn.W_Q") for name in weights),
            n_heads=n_heads,
            d_model=d_model,
            d_mlp=len(weights["blocks.0.mlp.b_in"]),
            d_vocab=len(weights["embed.W_E"]),
            n_ctx=len(weights["pos_embed.W_pos"]),
            act_fn=told.act_fn or "gelu",
            normalization_type="LN"
            if "ln_final.w" in weights
            else told.normalization_type or "LNPre",
        )
    except (KeyError, ValueError, TypeError) as error:
        raise ValueError(
            f"{path} holds no minGPT, nanoGPT or TransformerLens model: its tensors are named like "
            f"{next(iter(weights), None)!r}. For another kind, load it yourself and use mwi.wrap"
        ) from error
    found, wanted = {name: tuple(t.shape) for name, t in weights.items()}, cfg.shapes()
    for name in sorted(found.keys() | wanted.keys()):
        if found.get(name) != wanted.get(name):
            raise ValueError(
                f"{path}: {name} is {found.get(name, 'missing')}, and should be "
                f"{wanted.get(name, 'absent')}"
            )
        if not weights[name].isfinite().all():
            raise ValueError(f"{path}: {name} holds NaN or infinite values")
    return cfg


def _guess_world(path: Path, cfg: Config) -> str | None:
    """MetaOthello keeps each run in a folder such as `classic_nomidflip`, or in its `ckpts`."""
    if cfg.d_vocab == 61:
        return "classic-61"
    folder = path.absolute().parent
    named = registry.find(
        (folder.parent if folder.name == "ckpts" else folder).name.replace("_", "+")
    )
    return named.name if named and len(named.vocab) == cfg.d_vocab == 66 else None
