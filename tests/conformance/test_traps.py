"""The traps and public reports that need a model of their own."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import mwi
from mwi.hooks.access import sites
from mwi.hooks.access.hooking import hooked
from mwi.hooks.core import capture
from mwi.hooks.engine.transformer import shortcut
from tests import families
from tests.families import FAMILIES, GPT2_SITES, D, PlainGPT, hooked_transformer


def metric(logits):
    return (logits[:, -1, 3] - logits[:, -1, 7]).mean()


def same(found, wanted):
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("site", ["attn.hook_result", "hook_q_input", "hook_mlp_in"])
@pytest.mark.parametrize("name", ["hooked", "bridge"])
def test_a_site_behind_a_flag_that_is_off_is_an_error(tmp_path, name, site):
    """Trap 7."""
    edit = mwi.steer(FAMILIES[name](tmp_path), site=f"blocks.1.{site}", mode="scale", strength=0)
    with pytest.raises(ValueError, match="never fires while"), edit:
        pass


def test_a_site_that_the_forward_pass_misses_is_an_error(clean):
    plain = PlainGPT()
    plain.spare = nn.Linear(D, D)
    model = mwi.wrap(plain, sites={"spare": "spare"})
    with (
        pytest.raises(ValueError, match="spare never fired"),
        mwi.steer(model, site="spare", mode="scale"),
    ):
        model(clean)
    assert "never fired" in mwi.check_sites(model, clean)["problem"].item()


def test_a_hook_that_drops_games_is_an_error(gpt, clean):
    """Trap 13."""
    shrink = {sites.locate(gpt, "resid_post", 0): lambda acts: acts[:1]}
    with pytest.raises(ValueError, match=r"has shape \[4, 6, 32\], not \[1,"), hooked(gpt, shrink):
        gpt(clean)


def test_reads_do_not_depend_on_their_order(gpt, clean):
    """nnsight 398."""
    points = [sites.locate(gpt, *place) for place in [("mlp_out", 2), ("z", 0), ("resid_mid", 1)]]
    wanted = families.activations(clean)
    for order in (points, points[::-1]):
        for point, acts in zip(order, capture.record(gpt, clean, order, whole=False), strict=True):
            same(acts, wanted[point.kind, point.layer])


def test_a_hook_that_fires_three_times_is_read_once_and_edited_each_time(clean, corrupt):
    """Trap 11."""
    model, site = hooked_transformer(), "blocks.{layer}.ln1.hook_normalized"
    assert mwi.mean_difference(model, clean, corrupt, site=site).shape == (3, D)
    through_norm = mwi.patch(model, clean, corrupt, metric, over=site, by_pos=False)
    same(
        through_norm.values,
        mwi.patch(model, clean, corrupt, metric, over="attn", by_pos=False).values,
    )


@pytest.mark.parametrize("name", ["hooked", "bridge", "gpt2"])
def test_precision_comes_from_the_activations_not_the_config(tmp_path, name, clean, corrupt):
    """Trap 14."""
    model = FAMILIES[name](tmp_path)
    wanted = mwi.patch(model, clean, corrupt, metric).values
    nn.Module.double(model)
    if name == "hooked":
        model.cfg.dtype = torch.float64  # or its own norms would fail
    with mwi.steer(model, layer=1, head=0, direction=torch.ones(D)):
        assert model(clean).dtype == torch.float64
    same(mwi.patch(model, clean, corrupt, metric).values, wanted)


@pytest.mark.parametrize(
    ("options", "is_fast"),
    [
        ({}, True),
        ({"normalization_type": "RMS", "scale_attn_by_inverse_layer_idx": True}, True),
        ({"n_key_value_heads": 2}, True),  # TransformerLens 980
        ({"positional_embedding_type": "rotary", "gated_mlp": True}, True),
        (
            {"positional_embedding_type": "rotary", "rotary_dim": 4, "rotary_adjacent_pairs": True},
            True,
        ),
        ({"positional_embedding_type": "rotary", "n_key_value_heads": 1}, True),
        ({"attn_only": True}, True),
        ({"act_fn": "solu_ln"}, True),
        ({"original_architecture": "Olmo2ForCausalLM"}, False),
    ],
)
def test_sweeps_equal_the_stock_ones_whatever_the_architecture(clean, corrupt, options, is_fast):
    """Trap 8: nothing relies on `start_at_layer`."""
    from transformer_lens import patching

    model = hooked_transformer(**options)
    assert shortcut(model, clean[:1], "z").is_fused == is_fast
    with torch.no_grad():
        cache = model.run_with_cache(clean)[1]
        for over, stock in [
            ("resid_pre", patching.get_act_patch_resid_pre),
            ("head", patching.get_act_patch_attn_head_out_all_pos),
            ("k", patching.get_act_patch_attn_head_k_all_pos),
            ("v", patching.get_act_patch_attn_head_v_all_pos),
            ("pattern", patching.get_act_patch_attn_head_pattern_all_pos),
        ]:
            same(
                mwi.patch(model, clean, corrupt, metric, over=over).values,
                stock(model, corrupt, cache, metric),
            )


def test_heads_of_a_llama_with_shared_keys(clean, corrupt):
    """pyvene 158 and TransformerLens 980."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": D, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 20}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = LlamaConfig(
            **sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2
        )
        llama = LlamaForCausalLM(config).eval()
    attn = "model.layers.{layer}.self_attn"
    model = mwi.wrap(llama, sites={"z": f"{attn}.o_proj:input", "v": f"{attn}.v_proj"})
    assert mwi.patch(model, clean, corrupt, metric, over="v").values.shape == (2, 2)
    found = mwi.ablate(model, clean, metric, kind="zero", over="v").values[1, 0]
    with mwi.steer(model, layer=1, head=0, mode="scale", strength=0):
        with mwi.steer(model, layer=1, head=1, mode="scale", strength=0):
            steered = model(clean)
        with (
            pytest.raises(ValueError, match="from 0 to 1"),
            mwi.steer(model, layer=1, head=2, site="v", mode="scale"),
        ):
            pass
    llama.model.layers[1].self_attn.o_proj.weight.data[:, :16] = 0  # the heads that share value 0
    same(steered, llama(clean).logits)
    same(found, metric(steered))


def test_a_nanogpt_that_returns_only_its_last_logits_and_is_left_in_training_mode(clean, corrupt):
    """TransformerLens 498."""

    class Nano(PlainGPT):
        def forward(self, tokens):
            return super().forward(tokens)[0][:, -1:], None

    nano = Nano().train()
    model = mwi.wrap(nano, sites=nano.blocks)
    found = mwi.patch(model, clean, corrupt, metric, over="resid_post")
    same(found.values[-1, -1], metric(families.forward(clean)))
    assert all(module.training for module in nano.modules())


def test_hooks_work_before_and_after_folding_and_a_probe_notices(tmp_path, clean, corrupt):
    """TransformerLens 219."""
    model = FAMILIES["hooked"](tmp_path)
    before = mwi.patch(model, clean, corrupt, metric, over="resid").values
    probe = mwi.train_probe(model, clean, mwi.Target(clean % 2, clean >= 0, "classes"))
    model.process_weights_()
    same(mwi.patch(model, clean, corrupt, metric, over="resid").values, before)
    with pytest.raises(ValueError, match=r"other weights .those were unfolded"):
        probe.predict(model, clean)


def test_a_shipped_model_as_a_bridge_keeps_its_scores_and_the_global_generator(games, probe):
    state = torch.get_rng_state()
    bridge = mwi.load_bridge("classic-6x6")
    assert torch.equal(torch.get_rng_state(), state)
    assert mwi.evaluate(bridge, games).alpha > 0.99
    assert max(probe.score(bridge, games).accuracy) > 0.98


@pytest.mark.slow
def test_the_hooks_import_without_transformer_lens():
    """SAELens 738: no version of it can break the import."""
    code = "import sys; from mwi import *; print('transformer_lens' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.slow
def test_a_trained_gpt2_wrapped_and_as_a_bridge():
    from transformer_lens.model_bridge import TransformerBridge
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    try:
        gpt2, tokenizer = (
            kind.from_pretrained(name) for kind in (AutoModelForCausalLM, AutoTokenizer)
        )
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    clean, corrupt = tokenizer(["The capital of France is", "The capital of Japan is"]).input_ids
    paris, tokyo = tokenizer(" Paris Tokyo").input_ids

    def answer(logits):
        return logits[:, -1, paris] - logits[:, -1, tokyo]

    wrapped, bridge = (
        mwi.wrap(gpt2, sites=GPT2_SITES),
        TransformerBridge.boot_transformers(name, device="cpu"),
    )
    ours, theirs = (
        mwi.patch(m, clean, corrupt, answer, over="resid_mid", layers=[0, 5])
        for m in (wrapped, bridge)
    )
    torch.testing.assert_close(ours.values, theirs.values, atol=2e-3, rtol=0)
    share = ours.df.set_index(["layer", "pos"])["share"]
    assert (
        min(share[0, 3], share[5, 4]) > 0.9
    )  # the country at first, and in the end the last token
    logits = []
    for model in (wrapped, bridge):
        with mwi.steer(model, layer=4, head=5, direction=gpt2.lm_head.weight[paris], strength=20):
            logits.append(model(torch.tensor([corrupt])).log_softmax(-1))
    torch.testing.assert_close(*logits, atol=2e-3, rtol=0)


@pytest.mark.parametrize("n_logits", [families.VOCAB - 1, families.VOCAB + 5])
@torch.no_grad()
def test_a_model_may_predict_other_tokens_than_it_reads(clean, n_logits):
    model, final = hooked_transformer(d_vocab_out=n_logits), n_logits - 1
    logits = model(clean)[:, -1]
    same(mwi.logit_difference(model, final, 0)(model(clean)), logits[:, final] - logits[:, 0])
    assert len(mwi.neuron(model, clean, layer=0, index=1).tables["unembedding"]) == n_logits
    graph = mwi.trace(model, clean[0], token=final, against=0, measure=0)
    assert graph.lead == pytest.approx(float(logits[0, final] - logits[0, 0]), abs=1e-4)
    with pytest.raises(ValueError, match="is no token"):
        mwi.logit_difference(model, n_logits, 0)
