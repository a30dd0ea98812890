"""Every kind of dictionary of SAELens and of sparsify, against its own forward pass."""

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from torch import nn

import mwi
from mwi.inputs.splits import split
from tests.conformance.architectures import D, in_form

TOKENS = torch.randint(3, 30, (10, 6), generator=torch.Generator().manual_seed(0))
LABEL = mwi.Target(TOKENS % 2, TOKENS > 0, "classes")
HELD_OUT = TOKENS[split(np.arange(10), 0.5, 0)[1]]
SITES = {"resid_pre": "hook_resid_pre", "z": "attn.hook_z", "mlp_in": "mlp.hook_in"}


@pytest.fixture(scope="module")
def pair():
    return in_form("llama", "wrapped")


def measured(model, dictionary, **options):
    table = mwi.score_dictionary(model, TOKENS, LABEL, dictionary, holdout=0.5, **options).df
    return table.query("arm == 'dictionary'").set_index("metric")["value"]


def explained(acts, rebuilt):
    acts, rebuilt = (x.reshape(-1, acts.shape[2]) for x in (acts, rebuilt))
    return float(1 - (acts - rebuilt).square().sum() / (acts - acts.mean(0)).square().sum())


def randomised(module):
    rng = torch.Generator().manual_seed(0)
    for weight in module.parameters():
        weight.data = torch.randn(weight.shape, generator=rng) / 8
    return module.requires_grad_(False)


def of_sae_lens(kind, site, **settings):
    from sae_lens.registry import get_sae_class
    from sae_lens.saes.sae import SAEMetadata

    made, config = get_sae_class(kind)
    names = {"hook_name": f"blocks.1.{SITES[site]}"}
    if "transcoder" in kind:
        names["hook_name_out"] = "blocks.1.hook_mlp_out"
        settings |= {"d_out": D, "apply_b_dec_to_input": False}
    return randomised(made(config(d_in=D, d_sae=48, metadata=SAEMetadata(**names), **settings)))


@pytest.mark.parametrize(
    ("kind", "site", "settings"),
    [
        ("standard", "resid_pre", {"normalize_activations": "layer_norm"}),
        ("gated", "resid_pre", {"normalize_activations": "constant_norm_rescale"}),
        ("topk", "z", {"k": 5, "reshape_activations": "hook_z"}),
        ("jumprelu", "z", {}),
        ("matching_pursuit", "resid_pre", {"max_iterations": 4}),
        ("temporal", "resid_pre", {"n_heads": 2, "bottleneck_factor": 4, "kval_topk": 5}),
        ("transcoder", "mlp_in", {}),
        ("skip_transcoder", "mlp_in", {}),
        ("jumprelu_transcoder", "mlp_in", {}),
    ],
)
@torch.no_grad()
def test_saelens(pair, kind, site, settings):
    (model, oracle), sae = pair, of_sae_lens(kind, site, **settings)
    acts = oracle.acts(HELD_OUT, site, 1)
    given = acts.unflatten(2, (4, -1)) if "reshape_activations" in settings else acts
    written = "mlp_out" if site == "mlp_in" else site
    found, rebuilt = measured(model, sae), sae(given).flatten(2)
    assert found["l0"] == pytest.approx(float((sae.encode(given) != 0).sum(2).float().mean()))
    wanted = explained(oracle.acts(HELD_OUT, written, 1), rebuilt)
    assert found["explained_variance"] == pytest.approx(wanted, rel=1e-3)
    logits = oracle.run(HELD_OUT, (*oracle.at(written, 1), lambda _: rebuilt))
    loss = nn.functional.cross_entropy(logits[:, :-1].mT, HELD_OUT[:, 1:])
    assert found["spliced_loss"] == pytest.approx(float(loss), abs=1e-3)
    live = int(sae.encode(given).sum((0, 1)).argmax())
    unit = mwi.neuron(model, HELD_OUT, index=live, dictionary=sae)
    torch.testing.assert_close(unit.activations, sae.encode(given)[..., live], atol=1e-4, rtol=0)
    assert "unembedding" in unit.tables
    with pytest.raises(ValueError, match=f"reads blocks.1.{SITES[site]}, not"):
        measured(model, sae, layer=0, site="attn_out")


@pytest.mark.parametrize(("family", "centred"), [("gpt2", True), ("llama", False)])
@torch.no_grad()
def test_a_dictionary_of_a_centred_stream_is_given_one(family, centred):
    """TransformerLens centres the stream of a model with LayerNorms, and of no other."""
    (model, oracle), sae = in_form(family, "wrapped"), of_sae_lens("standard", "resid_pre")
    sae.cfg.metadata.model_from_pretrained_kwargs = {"center_writing_weights": True}
    raw = oracle.acts(HELD_OUT, "resid_pre", 1)
    acts = raw - centred * raw.mean(2, keepdim=True)
    live = int(sae.encode(acts).sum((0, 1)).argmax())
    unit = mwi.neuron(model, HELD_OUT, index=live, dictionary=sae).activations
    torch.testing.assert_close(unit, sae.encode(acts)[..., live], atol=1e-4, rtol=0)
    assert torch.allclose(unit, sae.encode(raw)[..., live], atol=1e-4) != centred
    logits = oracle.run(HELD_OUT, (*oracle.at("resid_pre", 1), lambda _: sae(acts)))
    loss = nn.functional.cross_entropy(logits[:, :-1].mT, HELD_OUT[:, 1:])
    assert measured(model, sae)["spliced_loss"] == pytest.approx(float(loss), abs=1e-3)


@pytest.mark.parametrize("transcode", [False, True])
@torch.no_grad()
def test_sparsify(pair, transcode):
    from sparsify import SparseCoder, SparseCoderConfig

    model, oracle = pair
    config = SparseCoderConfig(num_latents=48, k=5, transcode=transcode, skip_connection=transcode)
    coder = randomised(SparseCoder(D, config))
    x, y = (
        oracle.acts(HELD_OUT, s, 1)
        for s in (["mlp_in", "mlp_out"] if transcode else ["resid_post"] * 2)
    )
    own = coder(x.flatten(0, 1), y.flatten(0, 1))
    found = measured(model, coder, layer=1)
    assert (found["l0"], found["explained_variance"]) == pytest.approx(
        (5, 1 - float(own.fvu)), 1e-3
    )


def test_a_module_runs_without_dropout_and_keeps_its_mode(pair):
    noisy = nn.Sequential(nn.Dropout(0.5), nn.Identity())
    assert measured(pair[0], noisy, layer=0)["l0"] == D
    assert noisy.training


def test_a_huge_first_activation_explains_nothing():
    rng = torch.Generator().manual_seed(0)
    table, tokens = torch.randn(30, 16, generator=rng), TOKENS.clone()
    table[0, 0], tokens[:, 0] = 300, 0
    model = mwi.wrap(nn.Sequential(nn.Embedding.from_pretrained(table)), ["0"])
    useless = PCA(1).fit(table[tokens].flatten(0, 1))
    assert useless.explained_variance_ratio_[0] > 0.99
    found = mwi.score_dictionary(model, tokens, LABEL, useless, holdout=0.5).df
    assert found.query("metric == 'explained_variance'")["value"].item() < 0.2


def test_a_damaged_sae_names_its_folder(stored):
    (stored / "sae").mkdir()
    (stored / "sae/cfg.json").write_text("")
    with pytest.raises(ValueError, match="sae is damaged"):
        mwi.load_sae(stored)
