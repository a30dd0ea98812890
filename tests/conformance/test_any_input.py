"""Every form of input, of position and of metric, on each form of one small GPT."""

import random
import sys

import numpy as np
import pytest
import torch
from torch import nn

import mwi
from tests import families
from tests.dial import Dial
from tests.families import VOCAB, D, activations, edited, forward
from tests.hugging_face import Alone, encoded

CLEAN = [[3, 7, 9, 4, 11], [5, 8, 2], [6, 7, 12, 13]]
CORRUPT = [[3, 14, 9, 5, 11], [15, 8, 3], [6, 17, 12, 1]]
V = torch.randn(D, generator=torch.Generator().manual_seed(2))


def last(logits):
    return logits[:, -1, 3] - logits[:, -1, 7]


def close(found, wanted):
    torch.testing.assert_close(torch.as_tensor(found).float(), wanted.float(), atol=1e-4, rtol=0)


def episodes(prompts):
    world, (tokens, mask) = Dial(), encoded(prompts, "left").values()
    world.vocab = tuple(map(str, range(VOCAB)))
    return mwi.Episodes(world, tokens.numpy(), mask.numpy() == 1)


def with_mask(model, prompts, dtype):
    tokens, mask = encoded(prompts, "left", 2).values()
    return mwi.prompts(model, torch.where(mask == 1, tokens, -100), mask=mask.to(dtype))


FORMS = {
    "ragged": lambda model, prompts: prompts,
    "tensors": lambda model, prompts: [torch.tensor([prompt]) for prompt in prompts],
    "unpadded encoding": lambda model, prompts: {"input_ids": prompts},
    "right": lambda model, prompts: encoded(prompts, "right", 1),
    "left": lambda model, prompts: encoded(prompts, "left"),
    "episodes": lambda model, prompts: episodes(prompts),
    "float mask": lambda model, prompts: with_mask(model, prompts, torch.bfloat16),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_what_its_prompts_give_alone(gpt, form):
    pair = [FORMS[form](gpt, prompts) for prompts in (CLEAN, CORRUPT)]
    found = mwi.patch(gpt, *pair, last, over="mlp", layers=[1], pos=-2).by_game[:, 0]
    for value, good, bad in zip(found, CLEAN, CORRUPT, strict=True):
        source, at = (
            activations(torch.tensor([good]))["mlp_out", 1],
            torch.arange(len(good)) == len(good) - 2,
        )
        logits = edited(
            torch.tensor([bad]), "mlp_out", 1, lambda x, s=source, at=at: s.where(at[:, None], x)
        )
        close(value, last(logits)[0])


@pytest.mark.parametrize(
    "tool",
    [
        lambda m, a, b: mwi.patch(m, a, b, last, method="attribution", pos=-1),
        lambda m, a, b: mwi.path_patch(m, a, b, last, to=("k", 2, 1), heads=[(0, 1), (1, 2)]),
        lambda m, a, b: mwi.ablate(m, a, last, kind="zero", site="v", heads=[2], pos=slice(1, -1)),
        lambda m, a, b: mwi.ablate(m, a, last, reference=CORRUPT, layers=[0]),
        lambda m, a, b: mwi.ablate(m, a, last, kind="resample", reference=CORRUPT[0], layers=[0]),
    ],
)
def test_the_other_sweeps_do_too(gpt, tool):
    each = [tool(gpt, good, bad).by_game for good, bad in zip(CLEAN, CORRUPT, strict=True)]
    for side in ("left", "right"):
        close(tool(gpt, encoded(CLEAN, side), encoded(CORRUPT, side)).by_game, torch.cat(each))


@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_many_batches_and_a_metric_of_all_games_at_once(gpt, method):
    clean, corrupt = torch.randint(
        1, VOCAB, (2, 400, 12), generator=torch.Generator().manual_seed(0)
    )
    answers = clean[:, 0]

    def spread(logits):
        return logits[range(400), -1, answers].std()

    options = {"over": "resid_post", "layers": [2], "pos": -1, "method": method}
    found = mwi.patch(gpt, clean, corrupt, spread, **options)
    close(found.before, spread(forward(corrupt)))
    stream = activations(corrupt)["resid_post", 2].requires_grad_()
    (slope,) = torch.autograd.grad(
        spread(edited(corrupt, "resid_post", 2, lambda _: stream)), stream
    )
    estimate = (
        found.before + (slope * (activations(clean)["resid_post", 2] - stream)).sum().detach()
    )
    close(found.values[0], spread(forward(clean)) if method == "exact" else estimate)


def test_an_open_edit_follows_its_games_through_batches_and_padding(gpt):
    text, vectors = mwi.prompts(gpt, encoded(CLEAN, "left")), V * torch.arange(3.0)[:, None]
    plain = mwi.activations(gpt, text, layers=[0])[0]
    with mwi.steer(gpt, layer=0, direction=vectors, pos=text.find([7, 8, 12])):
        moved = mwi.activations(gpt, text, layers=[0], batch_size=2)[0] - plain
    close(moved, text.find([7, 8, 12])[..., None] * vectors[:, None])


@pytest.mark.parametrize("dtype", [torch.bool, torch.long, torch.uint8, torch.float])
def test_a_mask_of_0s_and_1s_is_a_mask(gpt, clean, dtype):
    mask = torch.eye(4, 6) + torch.eye(4, 6).roll(2, 1)
    with mwi.steer(gpt, layer=1, direction=V, pos=mask.to(dtype)):
        close(gpt(clean), edited(clean, "resid_post", 1, lambda x: x + mask[..., None] * V))
    edit = mwi.steer(gpt, layer=1, direction=V, pos=mask[:, :5].to(dtype))
    with pytest.raises(ValueError, match="for 6 positions"), edit:
        gpt(clean)


def test_a_flat_list_is_for_every_game_also_if_it_is_as_long_as_the_batch(gpt, clean):
    where = (torch.arange(6) > 1)[:, None]
    with mwi.steer(gpt, layer=1, direction=V, pos=[2, 3, 4, 5]):
        close(gpt(clean), edited(clean, "resid_post", 1, lambda x: x + where * V))


@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_a_metric_may_read_activations(gpt, family, clean, corrupt, method):
    own, source = activations(corrupt), activations(clean)
    before = own["resid_post", 1][:, -1] @ V
    after = before + (source["mlp_out", 1] - own["mlp_out", 1])[:, -1] @ V
    options = {"over": "mlp", "by_pos": False, "layers": [1, 2], "method": method}
    metric, seen = mwi.activation_metric(lambda acts: acts[:, -1] @ V, layer=1), []
    results = [mwi.patch(gpt, clean, corrupt, metric, **options)]
    place = gpt.hook_dict["blocks.2.hook_resid_pre"]
    if family in ("plain", "gpt2"):
        remove = place.module.register_forward_pre_hook(lambda _, x: seen.append(x[0])).remove
    else:
        place.add_hook(lambda acts, hook: seen.append(acts))
        remove = gpt.reset_hooks
    try:
        results.append(mwi.patch(gpt, clean, corrupt, lambda _: seen[-1][:, -1] @ V, **options))
        with pytest.raises(ValueError, match=r"game 1 has padding; use mwi\.activation_metric"):
            mwi.patch(gpt, CLEAN, CORRUPT, lambda _: seen[-1][:, -1] @ V, **options)
    finally:
        remove()
    for result in results:
        close(result.before_by_game, before)
        close(result.by_game, torch.stack([after, before], 1))
        close(result.source, (source["resid_post", 1][:, -1] @ V).mean())


def test_the_ready_made_metrics(gpt, clean, corrupt):
    log_p, log_q = (forward(tokens)[:, -1].log_softmax(-1) for tokens in (clean, corrupt))
    found = mwi.patch(gpt, clean, corrupt, mwi.kl_divergence(gpt, clean), layers=[2])
    close(
        found.before_by_game,
        nn.functional.kl_div(log_q, log_p, reduction="none", log_target=True).sum(1),
    )
    found = mwi.patch(gpt, clean, corrupt, mwi.logit_difference(gpt, [1, 2, 3, 4], 0), layers=[2])
    close(found.before_by_game, log_q[:, 1:5].diag() - log_q[:, 0])


def test_nan_is_counted_aloud_and_never_dropped(gpt, clean, corrupt):
    before = last(forward(corrupt))

    def fragile(logits):
        """NaN in game 0 alone, once a patch has moved it but not all the way."""
        moved = (last(logits) - before).abs() > 1e-3
        arrived = (last(logits) - last(forward(clean))).abs() < 1e-3
        return last(logits).masked_fill(moved & ~arrived & (torch.arange(4) == 0), torch.nan)

    with pytest.warns(UserWarning, match="NaN or infinite in 4 of 16 runs"):
        result = mwi.patch(gpt, clean, corrupt, fragile, layers=[0])
    assert result.df[["value", "change"]].isna().all(axis=None)
    assert "In 4 cells it is NaN" in result.caption


@pytest.mark.slow
def test_an_interrupt_at_any_line_leaves_nothing_behind(gpt, clean, corrupt):
    """The fixture counts the hooks. Lines of mwi and of contextlib are where a clean-up is."""
    left = [10**9]

    def trace(frame, event, _):
        if not any(part in frame.f_code.co_filename for part in ("/mwi/", "contextlib")):
            return None
        left[0] -= 1
        if left[0] == 0:
            raise KeyboardInterrupt
        return trace

    def run():
        sys.settrace(trace)
        try:
            mwi.dose_response(gpt, clean[:1], last, layer=1, direction=V, strengths=[1], pos=-1)
        finally:
            sys.settrace(None)

    gpt.train()
    run()
    n_lines, n_hooks, kept = 10**9 - left[0], families.n_hooks(gpt), []
    for line in random.Random(0).sample(range(1, n_lines), 25):
        left[0] = line
        try:
            run()
        except KeyboardInterrupt as error:
            kept.append(error)  # as a notebook does, which keeps every frame alive
        assert (families.n_hooks(gpt), torch.is_grad_enabled()) == (n_hooks, True), line
        assert all(module.training for module in gpt.modules()), line
    gpt.eval()
    assert len(kept) > 15


class Backwards(nn.Module):
    """It reads from right to left and takes no mask, so that any padding would reach its output."""

    def __init__(self, pooled):
        super().__init__()
        self.embed, self.rnn, self.pooled = (
            nn.Embedding(VOCAB, 8),
            nn.GRU(8, 8, batch_first=True),
            pooled,
        )

    def forward(self, tokens):
        out = self.rnn(self.embed(tokens).flip(1))[0].flip(1)
        return out.mean(1, keepdim=True) if self.pooled else out


@pytest.mark.parametrize("pooled", [False, True])
def test_a_model_that_padding_would_disturb_never_sees_any(pooled):
    model = mwi.wrap(Backwards(pooled), ["embed"])
    found = mwi.patch(model, CLEAN, CORRUPT, last, over="resid_post", by_pos=False)
    for prompts, values in [(CORRUPT, found.before_by_game), (CLEAN, found.by_game[:, 0])]:
        close(values, torch.cat([last(model(torch.tensor([p]))) for p in prompts]).detach())
    assert mwi.align(model, CLEAN, mwi.wrap(families.PlainGPT(), ["tok_emb"])).cka[0] > 0


def test_an_edit_checks_the_shape_of_its_site():
    class TimeFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, D)

        def forward(self, tokens):
            return self.embed(tokens.T).transpose(0, 1)

    model = mwi.wrap(TimeFirst(), ["embed"])
    edit = mwi.steer(model, layer=0, direction=V, pos=1)
    with pytest.raises(ValueError, match=r"\[5, 2, 32\], which does not start with"), edit:
        model(torch.tensor([CLEAN[0]] * 2))


def test_bare_tokens_that_look_padded_are_refused_with_what_to_pass():
    model = mwi.wrap(Alone("llama").module)
    for side in ("left", "right"):
        tokens = encoded(CLEAN, side)["input_ids"]
        with pytest.raises(ValueError, match=r"game 1 seems to be padded.*mwi.prompts"):
            mwi.activations(model, tokens)
    with (
        pytest.raises(ValueError, match="pass an attention_mask"),
        mwi.steer(model, layer=0, direction=V, pos=-1),
    ):
        model(tokens)


def test_dropout_is_off_in_a_bridge_of_a_model_in_training(clean):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    module = Alone("gpt2").module
    wanted = last(module(clean).logits).detach()
    bridge = build_bridge_from_module(
        module.train(), "GPT2LMHeadModel", hf_config=module.config
    ).train()
    result = mwi.patch(bridge, clean, clean, last, layers=[1])
    close(result.by_game, wanted[:, None, None].expand(-1, 1, 4))
    assert module.transformer.drop.training


def test_a_hooked_transformer_counts_positions_through_its_cache(clean):
    model = families.hooked_transformer(positional_embedding_type="rotary", n_ctx=32)
    options, wanted = {"do_sample": False, "stop_at_eos": False, "verbose": False}, clean
    with mwi.steer(model, layer=0, direction=5 * V, pos=slice(1, 8, 6)):
        made = model.generate(clean, 5, **options)
        for _ in range(5):
            wanted = torch.cat([wanted, model(wanted)[:, -1:].argmax(2)], 1)
    assert torch.equal(made, wanted)
    with mwi.steer(model, layer=0, direction=5 * V, pos=1):
        assert not torch.equal(made, model.generate(clean, 5, **options))


def test_a_position_that_generation_never_reaches_is_an_error():
    model = mwi.wrap(Alone("gpt2").module)
    with (
        pytest.raises(ValueError, match="never reached"),
        mwi.steer(model, layer=0, direction=V, pos=20),
    ):
        model.generate(CLEAN, max_new_tokens=2)


@pytest.mark.slow
def test_a_compiled_model_is_edited_as_any_other(clean, corrupt):
    net = families.PlainGPT().eval()
    compiled = torch.compile(net, backend="eager")
    compiled(clean)
    model = mwi.wrap(compiled, "blocks.{layer}")
    again = torch.compile(model, backend="eager")
    again(clean)
    with mwi.steer(again, layer=1, direction=V):
        close(again(clean), edited(clean, "resid_post", 1, V.add))
    options = {"over": "resid_post", "layers": [2], "pos": -1}
    close(mwi.patch(again, clean, corrupt, last, **options).by_game[:, 0], last(forward(clean)))


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("some text", {}, "no tokenizer"),
        ([[1, 2], []], {}, "prompt 1 has no tokens"),
        ([[1, 2]], {"mask": [[1, 2]]}, "must hold 0s and 1s"),
        ([[1, 2], [3]], {"mask": [[1], [1]]}, "one entry for each token"),
        ({"ids": [1]}, {}, "has input_ids"),
        ({"input_ids": [[1, 2]], "token_type_ids": [[0, 1]]}, {}, "pairs of sentences"),
        ([[1, 2], [np.nan]], {}, "game 1, position 0"),
    ],
)
def test_bad_prompts_are_named(gpt, given, options, message):
    with pytest.raises(ValueError, match=message):
        mwi.prompts(gpt, given, **options)
