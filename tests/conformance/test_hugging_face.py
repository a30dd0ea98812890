"""Padded on either side, a batch gets what plain hooks give its prompts alone."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mwi
from mwi.hooks.engine.transformer import shortcut
from tests import families
from tests.hugging_face import FAMILIES, HEADS, VOCAB, Alone, D, encoded

CLEAN = [[3, 7, 9, 4, 11], [5, 8, 2], [6, 7, 12, 13]]
CORRUPT = [[3, 14, 9, 5, 11], [15, 8, 3], [6, 17, 12, 1]]
V = 3 * torch.randn(D, generator=torch.Generator().manual_seed(0))
SIDES = pytest.mark.parametrize("side", ["left", "right"])
LENGTHS = st.lists(st.integers(2, 6), min_size=2, max_size=4)


@pytest.fixture(scope="module", params=FAMILIES)
def alone(request):
    return Alone(request.param)


@pytest.fixture(scope="module")
def wrapped(alone):
    model = mwi.wrap(alone.module)
    yield model
    assert families.n_hooks(model) == 0


def last(logits):
    return logits[:, -1, 3] - logits[:, -1, 7]


def close(found, wanted, tolerance=2e-4):
    torch.testing.assert_close(torch.as_tensor(found).float(), wanted, atol=tolerance, rtol=1e-4)


def putting(source, rows=slice(None), columns=slice(None)):
    def change(acts):
        acts[rows, columns] = source[rows, columns]
        return acts

    return change


def adding(rows):
    def change(acts):
        acts[rows] += V
        return acts

    return change


def patched(alone, site, layer, rows=slice(None), columns=slice(None), pairs=(CLEAN, CORRUPT)):
    changes = (putting(alone.acts(good, site, layer), rows, columns) for good in pairs[0])
    runs = (alone.logits(bad, site, layer, c) for bad, c in zip(pairs[1], changes, strict=True))
    return torch.cat([last(logits[None]) for logits in runs])


def test_every_site_is_found_and_sound(wrapped):
    table = mwi.check_sites(wrapped, CLEAN)
    assert len(table) >= 2 * 10
    assert set(table["problem"]) == {""}


def test_queries_keys_and_values_are_those_that_attention_uses(alone, wrapped):
    """A head with no queries or no keys attends evenly: its output is the mean value so far."""
    v = mwi.activations(wrapped, CLEAN[0], site="v")[1, 0]
    mean = v.cumsum(0) / torch.arange(1, 6)[:, None, None]
    mean = mean[-1:].expand_as(v) if alone.module.config.model_type == "bert" else mean
    for site in "qk":
        with mwi.steer(wrapped, layer=1, site=site, mode="scale", strength=0):
            z = mwi.activations(wrapped, CLEAN[0], site="z")[1, 0]
        close(z, mean.repeat_interleave(HEADS // v.shape[1], 1))


@settings(max_examples=4)
@given(LENGTHS, st.sampled_from(["left", "right"]), st.integers(0, 1), st.integers(0, 2**16))
def test_head_sweeps(alone, wrapped, lengths, side, spare, seed):
    rng = np.random.default_rng(seed)
    pairs = [[rng.integers(1, VOCAB, n).tolist() for n in lengths] for _ in range(2)]
    found = mwi.patch(wrapped, *(encoded(p, side, spare) for p in pairs), last, heads=[1]).by_game
    size = alone.acts(CLEAN[0], "z", 0).shape[1] // HEADS
    for layer in range(2):
        close(
            found[:, layer, 0],
            patched(alone, "z", layer, slice(None), slice(size, 2 * size), pairs),
        )


@SIDES
def test_named_positions_and_neurons(alone, wrapped, side):
    clean, corrupt = (mwi.prompts(wrapped, encoded(p, side)) for p in (CLEAN, CORRUPT))
    named = {"second": clean.find([7, 8, 7]), "end": clean.last(), "first": 0}
    found = mwi.patch(wrapped, clean, corrupt, last, over="resid_post", layers=[0], pos=named)
    assert found.df["pos"].tolist() == [*named]
    for column, place in enumerate([1, -1, 0]):
        close(found.by_game[:, 0, column], patched(alone, "resid_post", 0, place))
    found = mwi.patch(
        wrapped, clean, corrupt, last, over="neuron", neurons=[5], pos=slice(-2, None)
    )
    close(found.by_game[:, 1, 0], patched(alone, "mlp_post", 1, slice(-2, None), 5))


@SIDES
def test_reading(alone, wrapped, side):
    text = encoded(CLEAN, side)
    real, each = text["attention_mask"] == 1, [alone.acts(p, "resid_post", 1) for p in CLEAN]
    close(mwi.activations(wrapped, text, batch_size=2)[1][real], torch.cat(each))
    ends = torch.stack([acts[-1] for acts in each]).mean(0) - each[1][-1]
    close(mwi.mean_difference(wrapped, text, CLEAN[1], pos=-1)[1], ends)
    probe = mwi.train_probe(wrapped, text, mwi.Target(text["input_ids"], real, "numbers"))
    close(
        probe.weight[1],
        mwi.fit_probe(torch.cat(each), text["input_ids"][real].float()).weight[0],
        1e-3,
    )


@SIDES
@pytest.mark.parametrize("pos", [-1, 1, slice(-2, None)])
def test_steering_in_a_tool_and_in_a_call_of_ones_own(alone, wrapped, side, pos):
    text = encoded(CLEAN, side)
    wanted = torch.stack([alone.logits(p, change=adding(pos))[-1] for p in CLEAN])
    curve = mwi.dose_response(wrapped, text, last, layer=0, direction=V, strengths=[1], pos=pos)
    close(curve.df["value"][0], last(wanted[:, None]).mean())
    places = (text["attention_mask"].cumsum(1) - 1).clamp(min=0)
    with torch.no_grad(), mwi.steer(wrapped, layer=0, direction=V, pos=pos):
        logits = alone.module(**text, position_ids=places).logits
    close(logits[mwi.prompts(wrapped, text).last()], wanted)


@pytest.mark.parametrize("pos", [0, [2, 6], slice(4, None), "last"])
def test_a_position_is_a_place_in_the_whole_sequence_while_generating(alone, wrapped, pos):
    if alone.module.config.model_type == "bert":
        pytest.skip("an encoder does not generate")
    text = mwi.prompts(wrapped, CLEAN)
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    with mwi.steer(wrapped, layer=0, direction=V, pos=text.last() if pos == "last" else pos):
        made = wrapped.generate(text, do_sample=False, **options)
    for game, prompt in enumerate(CLEAN):
        whole = prompt + made.sequences[game, 5:].tolist()
        wanted = alone.logits(whole, change=adding(len(prompt) - 1 if pos == "last" else pos))
        close(torch.stack(made.logits)[:, game], wanted[len(prompt) - 1 : -1])


def test_a_path_into_an_mlp_takes_all_of_its_inputs(wrapped):
    into, out_of = (
        mwi.path_patch(wrapped, CLEAN, CORRUPT, last, over="embed", to=(site, 1))
        for site in ("mlp_pre", "mlp_post")
    )
    assert into.df["change"].abs().max() > 0.005
    close(into.by_game, out_of.by_game.float())


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text"])
@pytest.mark.parametrize("site", ["q", "k", "v", "resid_mid", "mlp_pre", "mlp_out"])
def test_the_fused_pass_equals_the_models_own(family, site):
    model = mwi.wrap(Alone(family).module)
    assert shortcut(model, torch.tensor(CLEAN[:1]), "z")
    options = {"over": site, "by_pos": True}
    mask = mwi.prompts(model, CLEAN).mask
    for metric in (last, lambda logits: (logits[..., 3] * mask).sum(1)):
        fused = mwi.patch(model, CLEAN, CORRUPT, metric, **options).values
        with model.module.register_forward_hook(lambda *_: None):
            close(fused, mwi.patch(model, CLEAN, CORRUPT, metric, **options).values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.slow
def test_half_precision_comes_close_in_every_tool(dtype):
    module = Alone("gpt2").module.to(dtype)
    half, full = mwi.wrap(module), mwi.wrap(copy.deepcopy(module).float())
    tokens = torch.randint(1, VOCAB, (2, 60, 5), generator=torch.Generator().manual_seed(0))
    for name, call in (TOOLS | ON_THE_GRAPH).items():
        found, wanted = (torch.as_tensor(np.array(call(m, *tokens))).double() for m in (half, full))
        assert (found - wanted).norm() < 0.1 * wanted.norm(), name


@pytest.mark.slow
def test_no_grad_and_inference_mode_change_nothing():
    model = mwi.wrap(Alone("gpt2").module)
    tokens = torch.randint(1, VOCAB, (2, 12, 5), generator=torch.Generator().manual_seed(0))
    tools = TOOLS | ON_THE_GRAPH
    wanted = {name: call(model, *tokens) for name, call in tools.items()}
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            model = mwi.wrap(Alone("gpt2").module)
            for name, call in tools.items():
                np.testing.assert_allclose(call(model, *tokens.clone()), wanted[name], atol=1e-4)
            assert not torch.is_grad_enabled()


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_every_tool_gives_the_same_on_a_gpu(family):
    on_cpu, on_gpu = (mwi.wrap(Alone(family).module.to(device)) for device in ("cpu", "cuda"))
    rng = np.random.default_rng(0)
    lengths = rng.integers(3, 6, 40)
    pair = [encoded([rng.integers(1, VOCAB, n).tolist() for n in lengths], "left") for _ in "ab"]
    for name, call in (TOOLS if family == "bert" else TOOLS | ON_THE_GRAPH).items():
        np.testing.assert_allclose(
            call(on_gpu, *pair), call(on_cpu, *pair), atol=5e-3, err_msg=name
        )
    assert mwi.activations(on_gpu, pair[0]).is_cuda


def parity(model, games):
    text = mwi.prompts(model, games)
    return mwi.Target(text.tokens % 2, text.mask, "classes")


def answers(model):
    """Made afresh, so that in inference mode it holds tensors of that mode."""
    return mwi.logit_difference(model, torch.tensor([3]), 7)


def crossed(model, a):
    probe = mwi.train_probe(model, a, parity(model, a))
    return mwi.cross_probe(model, a, last, matched=probe, cross=probe, to=1).df["value"]


def first_acts(model, games):
    return mwi.activations(model, games, layers=[0])[0].flatten(0, 1)


TOOLS = {
    "patch": lambda m, a, b: mwi.patch(m, a, b, answers(m)).values,
    "attribution": lambda m, a, b: mwi.patch(m, a, b, answers(m), method="attribution").values,
    "ablate": lambda m, a, b: mwi.ablate(m, a, last, over="mlp").values,
    "resample": lambda m, a, b: mwi.ablate(m, a, last, kind="resample", reference=b).values,
    "kl": lambda m, a, b: mwi.patch(m, a, b, mwi.kl_divergence(m, a), layers=[1]).values,
    "path_patch": lambda m, a, b: mwi.path_patch(m, a, b, last, to=("v", 1), layers=[0]).values,
    "mean_difference": lambda m, a, b: mwi.mean_difference(m, a, b, pos=-1),
    "dose_response": lambda m, a, b: mwi.dose_response(
        m, a, last, layer=0, direction=first_acts(m, a)[4], pos=-1
    ).df["value"],
    "ridge": lambda m, a, b: mwi.train_probe(m, a, parity(m, a)).probabilities(m, a)[:, :, -1],
    "logistic": lambda m, a, b: mwi.evaluate_probe(m, a, parity(m, a), kind="logistic").df["value"],
    "label of activations": lambda m, a, b: (
        mwi.train_probe(
            m, a, target := mwi.Target(mwi.activations(m, a)[0], parity(m, a).mask, "numbers")
        )
        .score(m, a, target)
        .r2
    ),
    "cross_probe": lambda m, a, b: crossed(m, a),
    "align": lambda m, a, b: mwi.align(m, a, m, b).cka,
    "cka": lambda m, a, b: mwi.cka(first_acts(m, a), first_acts(m, a) + first_acts(m, b)),
    "angles": lambda m, a, b: mwi.principal_angles(first_acts(m, a)[3:5], first_acts(m, b)[3:5]),
    "dictionary": lambda m, a, b: mwi.score_dictionary(
        m, a, parity(m, a), first_acts(m, a)[3:5], layer=0
    ).df.query("metric != 'recovered'")["value"],
    "subspace": lambda m, a, b: mwi.find_subspace(m, a, b, 3, layer=0, steps=2).basis,
    "logit_lens": lambda m, a, b: mwi.logit_lens(m, a).logits,
    "neuron": lambda m, a, b: mwi.neuron(m, a, layer=1, index=2).activations[:, -1],
}
ON_THE_GRAPH = {
    "eap-ig": lambda m, a, b: mwi.patch_edges(m, a, b, answers(m)).by_game,
    "exact edges": lambda m, a, b: mwi.patch_edges(m, a, b, answers(m), method="exact").by_game,
    "faithfulness": lambda m, a, b: (
        mwi.faithfulness(m, [(0, 0), (1, 1)], a, b, mwi.kl_divergence(m, a)).value
    ),
    "decompose": lambda m, a, b: mwi.decompose(m, a, token=3).by_game,
}
