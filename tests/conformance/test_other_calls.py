"""A Hugging Face model that is changed after wrapping, is called in part, or is of no family."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import BloomConfig, BloomForCausalLM

import mwi
from tests.conformance.architectures import ROWS, D, Oracle, built
from tests.hugging_face import encoded

PROMPTS = [[3, 7, 9, 4, 11], [5, 8, 2]]
V = 3 * torch.randn(D, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def test_sites_follow_an_adapter_that_is_added_or_merged_after_wrapping():
    tokens, module = torch.tensor(PROMPTS[:1]), built("llama")
    early, plain = mwi.wrap(module), Oracle(built("llama"), ROWS["llama"])
    lora = LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear")
    adapted = get_peft_model(module, lora).eval()
    late = mwi.wrap(adapted)
    found = [mwi.activations(early, tokens, site="mlp_out")[0]]
    merged = Oracle(adapted.merge_and_unload(), ROWS["llama"])
    found.append(mwi.activations(late, tokens, site="mlp_out")[0])
    for acts in found:
        torch.testing.assert_close(acts, merged.acts(tokens, "mlp_out", 0), atol=1e-4, rtol=0)
        assert not torch.allclose(acts, plain.acts(tokens, "mlp_out", 0), atol=0.1)


def test_a_probe_belongs_to_the_adapter_that_was_switched_on():
    lora = LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear")
    adapted = get_peft_model(built("llama"), lora).eval()
    adapted.add_adapter("other", lora)
    probe = mwi.train_probe(model := mwi.wrap(adapted), PROMPTS, [0, 1])
    with adapted.disable_adapter():
        with pytest.raises(ValueError, match="crossed"):
            probe.predict(model, PROMPTS)
        plain = mwi.train_probe(model, PROMPTS, [0, 1])
    assert probe.score(model, PROMPTS, [0, 1]).accuracy == [1, 1]
    assert plain.score(mwi.wrap(built("llama")), PROMPTS, [0, 1]).accuracy == [1, 1]
    adapted.set_adapter("other")
    with pytest.raises(ValueError, match="crossed"):
        probe.predict(model, PROMPTS)


@torch.no_grad()
def test_an_edit_learns_of_padding_from_a_call_of_the_base_model():
    module, alone = built("llama"), Oracle(built("llama"), ROWS["llama"])
    with mwi.steer(mwi.wrap(module), layer=0, direction=V, pos=1):
        found = module.lm_head(module.model(**encoded(PROMPTS, "left"))[0])[1, -1]
    hook = (*alone.at("resid_post", 0), lambda x: x + V * (torch.arange(3) == 1)[:, None])
    wanted = alone.run(torch.tensor(PROMPTS[1:]), hook)[0, -1]
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_static_cache_changes_no_steered_generation(beams):
    model = mwi.wrap(built("gemma2"))
    options = {"max_new_tokens": 4, "do_sample": False, "num_beams": beams}
    options |= {"output_logits": True, "return_dict_in_generate": True}

    def logits(**more):
        return torch.stack(model.generate(PROMPTS, **options, **more).logits)

    with mwi.steer(model, layer=0, direction=V, pos=[1, 5]):
        found = logits(cache_implementation="static")
        torch.testing.assert_close(found, logits(), atol=1e-4, rtol=0)
    assert not torch.allclose(found, logits(), atol=0.1)


@pytest.mark.parametrize(
    "tool",
    [
        lambda model: mwi.logit_difference(model, 3, 7),
        lambda model: mwi.kl_divergence(model, PROMPTS),
        lambda model: mwi.logit_lens(model, PROMPTS),
        lambda model: mwi.find_subspace(model, PROMPTS, PROMPTS[::-1], 3, layer=0),
    ],
)
def test_a_last_stream_is_not_taken_for_logits(tool):
    with pytest.raises(ValueError, match="LlamaModel has no head"):
        tool(mwi.wrap(built("llama").model))


@torch.no_grad()
def test_a_bridge_of_an_unknown_wiring_is_patched_by_its_own_pass_and_has_no_edges():
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    config = BloomConfig(vocab_size=30, hidden_size=D, n_head=4, initializer_range=0.2)
    module = BloomForCausalLM(config).eval()
    model = build_bridge_from_module(module, "BloomForCausalLM", hf_config=config)
    pair, metric = ([3, 7, 9], [4, 7, 9]), mwi.logit_difference(model, 3, 7)
    found = mwi.patch(model, *pair, metric, over="resid_pre", layers=[0]).values[0]
    wanted = metric(model(torch.tensor(pair)))
    torch.testing.assert_close(found, wanted[[0, 1, 1]], atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="not in mwi's graph"):
        mwi.patch_edges(model, *pair, metric)
