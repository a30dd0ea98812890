import pytest
import torch
from torch import nn

import mwi
from tests.families import PlainGPT

TOKENS = torch.tensor([[1, 2, 3], [4, 5, 6]])


@pytest.mark.parametrize(
    "sites",
    ["blocks.*", {"resid_post": "blocks.{layer}"}, [f"blocks.{i}" for i in range(3)]],
)
def test_ways_to_name_the_layers(sites):
    names = [f"blocks.{i}.hook_resid_post" for i in range(3)]
    assert list(mwi.wrap(PlainGPT(), sites=sites).hook_dict) == names


def test_a_network_with_no_tokens_or_positions_is_steered_by_its_own_names():
    net, x = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)), torch.ones(4, 3)
    model, v = mwi.wrap(net, sites={"hidden": "1", "each": ["0", "2"]}), torch.arange(5.0)
    with mwi.steer(model, site="hidden", direction=v):
        steered = net(x)  # the module itself is hooked, not a copy
    torch.testing.assert_close(steered, net[2](net[:2](x) + v))
    with mwi.steer(model, site="each", layer=1, mode="scale", strength=0):
        assert not model(x).any()


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(9, 4), nn.GRU(4, 5)

    def forward(self, tokens):
        return {"logits": self.rnn(input=self.embed(tokens.T))[0].transpose(0, 1)}


def test_a_recurrent_module_with_time_first_and_keyword_inputs():
    net, sites = TimeFirst(), {"state": "rnn", "fed": "rnn:input"}
    model = mwi.wrap(net, sites=sites, batch_first=False)
    result = mwi.patch(model, TOKENS, TOKENS + 1, lambda out: out[:, 0].sum(), over="fed")
    assert result.values[0].tolist() == pytest.approx([result.source, *[result.before] * 2])
    with pytest.raises(ValueError, match=r"\[3, 2, 5\], which does not start with"):
        mwi.mean_difference(mwi.wrap(net, sites=sites), TOKENS, TOKENS, site="state")


def test_the_self_check_finds_a_misnamed_stream():
    sites = {
        "resid_pre": "blocks.*:input",
        "attn_out": "blocks.*.attn",
        "resid_mid": "blocks.*.ln2",
    }
    problems = mwi.check_sites(mwi.wrap(PlainGPT(), sites=sites), TOKENS)["problem"]
    assert problems.tolist() == ["", "", "part of the model's state bypasses it"] * 3


@pytest.mark.parametrize(
    ("sites", "message"),
    [
        ({"resid_post": "block.{layer}"}, "unknown submodule 'block.0'; the nearest are blocks.0"),
        ({"z": "blocks.*.attn.proj:input"}, "pass n_heads="),
        ({"x": "head:in"}, "after a colon write"),
        ({"x": nn.ReLU()}, "not a submodule"),
        ({}, "at least one site"),
    ],
)
def test_bad_sites_are_named(sites, message):
    with pytest.raises(ValueError, match=message):
        mwi.wrap(PlainGPT(), sites=sites)


def test_an_unwrapped_module_is_told_to_wrap():
    with pytest.raises(TypeError, match=r"mwi\.wrap"):
        mwi.patch(PlainGPT(), TOKENS, TOKENS, torch.sum)
