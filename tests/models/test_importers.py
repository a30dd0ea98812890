"""Synthetic files in the published layouts, against a forward pass written apart from mwi."""

import itertools
import pathlib

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import mwi
from tests.families import forward, hooked_transformer, mingpt_weights


def saved(path, vocab):
    weights = mingpt_weights(layers=2, vocab=vocab, context=59)
    masks = {f"blocks.{i}.attn.mask": torch.ones(1, 1, 59, 59).tril() for i in range(2)}
    path.parent.mkdir(exist_ok=True, parents=True)
    torch.save(weights | masks, path)
    return weights


@pytest.mark.parametrize("folder", ["classic_nomidflip", "data/classic_nomidflip/ckpts"])
def test_a_metaothello_checkpoint_takes_its_world_from_its_folder(tmp_path, folder):
    weights = saved(path := tmp_path / folder / "epoch_250.ckpt", 66)
    model, tokens = mwi.load(path, n_heads=8), mwi.world("classic").sample(3).tensor()[:, :59]
    torch.testing.assert_close(
        model(tokens), forward(tokens, w=weights, heads=8), atol=1e-4, rtol=0
    )
    assert model.card["world"] == "classic+nomidflip"
    assert mwi.evaluate(model, tokens).games == 3
    assert mwi.load(path, world="iago", n_heads=8).card["world"] == "iago"


def test_lis_model_and_its_folded_port_agree(tmp_path):
    weights = saved(tmp_path / "gpt_synthetic.ckpt", 61)
    model, games = (
        mwi.load(tmp_path / "gpt_synthetic.ckpt", n_heads=8),
        mwi.world("classic-61").sample(6),
    )
    scores = mwi.evaluate(model, games)
    model.process_weights_()
    torch.save(model.state_dict(), tmp_path / "synthetic_model.pth")
    assert "ln_final.w" not in model.state_dict()

    tokens = games.tensor()[:, :59]
    wanted = forward(tokens, w=weights, heads=8).log_softmax(-1)
    for load in (mwi.load, mwi.load_bridge):
        port = load(tmp_path / "synthetic_model.pth", act_fn="gelu", normalization_type="LNPre")
        torch.testing.assert_close(port(tokens).log_softmax(-1), wanted, atol=1e-4, rtol=0)
        assert mwi.evaluate(port, games).alpha == pytest.approx(scores.alpha, abs=1e-4)
    assert mwi.evaluate_probe(port, games, "board").probe.weight.shape == (2, 32, 64, 3)


def test_a_state_dict_as_training_scripts_save_it(tmp_path):
    weights = saved(tmp_path / "a.ckpt", 66)
    wrapped = {"epoch": 3, "state_dict": {f"module.{k}": w for k, w in weights.items()}}
    torch.save(wrapped, tmp_path / "b.PT", _use_new_zipfile_serialization=False)
    save_file(weights, tmp_path / "c.safetensors")
    assert len({mwi.load(path, n_heads=8).card["fingerprint"] for path in tmp_path.iterdir()}) == 1


def test_what_a_file_does_not_record_is_asked_for(tmp_path):
    saved(tmp_path / "a.ckpt", 61)
    with pytest.raises(ValueError, match=r"pass n_heads=$"):
        mwi.load(tmp_path / "a.ckpt")
    own = hooked_transformer(act_fn="relu", normalization_type="RMSPre", initializer_range=0.3)
    torch.save(own.state_dict(), path := tmp_path / "b.pth")
    with pytest.raises(ValueError, match=r"pass act_fn=.* and normalization_type="):
        mwi.load(path)
    tokens = torch.tensor([[3, 9, 4]])
    for load in (mwi.load, mwi.load_bridge):
        model = load(path, act_fn="relu", normalization_type="RMSPre")
        torch.testing.assert_close(model(tokens), own(tokens), atol=1e-4, rtol=0)


def test_the_published_shape_is_assumed_only_if_the_model_then_plays(tmp_path):
    torch.save(mingpt_weights(8, 512, 2048, 61, 59), path := tmp_path / "random.ckpt")
    with pytest.raises(ValueError, match=r"does not play classic-61.*n_heads="):
        mwi.load(path)


@pytest.mark.parametrize("bias", [True, False])
def test_a_nanogpt_checkpoint(tmp_path, bias):
    weights = mingpt_weights(layers=2)
    weights = {k: w * (bias or not k.endswith("bias")) for k, w in weights.items()}
    weights["head.weight"] = weights["tok_emb.weight"]
    state = {"wte.weight": weights["tok_emb.weight"], "wpe.weight": weights["pos_emb"][0]}
    names = {"ln_1": ["ln1"], "ln_2": ["ln2"], "mlp.c_fc": ["mlp.0"], "mlp.c_proj": ["mlp.2"]}
    names |= {"attn.c_attn": ["attn.query", "attn.key", "attn.value"], "attn.c_proj": ["attn.proj"]}
    for end in ("weight", "bias")[: 1 + bias]:
        state[f"ln_f.{end}"] = weights[f"ln_f.{end}"]
        for i, (theirs, ours) in itertools.product(range(2), names.items()):
            state[f"h.{i}.{theirs}.{end}"] = torch.cat(
                [weights[f"blocks.{i}.{x}.{end}"] for x in ours]
            )
    state = {f"_orig_mod.transformer.{name}": weight for name, weight in state.items()}
    state["_orig_mod.lm_head.weight"] = weights["head.weight"]
    torch.save({"model": state, "model_args": {"n_head": 2}, "iter_num": 5}, tmp_path / "ckpt.pt")
    tokens = torch.tensor([[3, 9, 4, 1]])
    wanted = forward(tokens, w=weights, heads=2)
    torch.testing.assert_close(mwi.load(tmp_path / "ckpt.pt")(tokens), wanted, atol=1e-3, rtol=0)


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def test_a_file_loads_exactly_or_is_refused(tmp_path):
    """TransformerLens 1587."""
    path = tmp_path / "gpt.ckpt"
    weights = saved(path, 66)
    for state, options, message in [
        (Planted(tmp_path / "ran"), {}, "never unpickles"),
        (torch.zeros(3), {}, "not a state dict"),
        ({"proj.weight": torch.zeros(3)}, {}, "holds no minGPT"),
        (
            {k: w for k, w in weights.items() if k != "blocks.1.ln2.bias"},
            {},
            r"1\.ln2\.b is missing",
        ),
        (weights | {"head.bias": torch.zeros(66)}, {}, "'head.bias', which minGPT does not"),
        (weights | {"ln_f.bias": torch.zeros(5)}, {}, r"is \(5,\), and should be \(32,\)"),
        (weights | {"ln_f.bias": torch.full((32,), np.nan)}, {}, "NaN"),
        (weights, {"n_heads": 5}, "does not fit 5 heads"),
        (weights, {"world": "classic-61"}, "has 66 tokens, and classic-61 has 61"),
    ]:
        torch.save(state, path)
        with pytest.raises(ValueError, match=message):
            mwi.load(path, **options)
    assert not (tmp_path / "ran").exists()
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match="damaged"):
        mwi.load(path)
