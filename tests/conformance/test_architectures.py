"""Every tool on every family and form, against plain torch hooks on the model itself.

The manual's table of what works where is written from these checks, by `scripts/support_table.py`.
"""

import copy

import numpy as np
import pytest
import torch
from torch.nn.utils import prune

import mwi
from mwi.hooks.engine.transformer import checked
from tests.conformance.architectures import FORMS, HEADS, ROWS, VOCAB, D, Oracle, built, in_form
from tests.conformance.test_text import downloaded
from tests.conftest import ROOT
from tests.hugging_face import encoded

CLEAN, CORRUPT = torch.randint(3, VOCAB, (2, 3, 7), generator=torch.Generator().manual_seed(0))
CORRUPT[:, :2] = CLEAN[:, :2]
EDGES = ["input->a1.h1<q>", "a0.h2->a1.h1<k>", "m0->a1.h2<v>", "a0.h1->m1", "a1.h0->logits"]


def last(logits):
    return logits[:, -1, 3] - logits[:, -1, 7]


def activations_and_probes(model, oracle, close):
    for site in ("resid_pre", "z", "attn_out", "mlp_in", "mlp_out", "resid_post"):
        close(
            mwi.activations(model, CLEAN, site=site, layers=[1])[0].flatten(2),
            oracle.acts(CLEAN, site, 1),
        )
    assert set(mwi.check_sites(model, CLEAN).query("site.str.contains('.1.')")["problem"]) == {""}
    probe = mwi.train_probe(model, CLEAN, mwi.Target(CLEAN % 2, CLEAN > 0, "classes"))
    with mwi.intervene(model, probe, to=1, layers=[1]):
        assert (probe.predict(model, CLEAN)[1, :, -1] == 1).all()


def patterns(model, oracle, close):
    close(mwi.activations(model, CLEAN, site="pattern"), oracle.patterns(CLEAN))
    # The pattern is all that queries and keys decide, so with the values it decides z.
    values = mwi.activations(model, CLEAN, site="v", layers=[0])[0].float()
    values = values.repeat_interleave(oracle.n_heads // values.shape[2], 2)
    z = torch.einsum("bqhk,bkhc->bqhc", oracle.patterns(CORRUPT)[0], values).flatten(2)
    hook = (*oracle.at("z", 0), lambda old: z.where(oracle.of_head(z, 1), old))
    wanted = last(oracle.run(CLEAN, hook))
    options = {"over": "pattern", "heads": [(0, 1)], "direction": "noise"}
    close(mwi.patch(model, CLEAN, CORRUPT, last, **options).by_game[:, 0], wanted)
    new = oracle.patterns(CORRUPT)[0, :, :, 1]
    with mwi.edit(model, lambda _: new, layer=0, site="pattern", head=1):
        close(last(model(CLEAN)), wanted)


def patching(model, oracle, close):
    def patched(site, layer, where):
        new = oracle.acts(CLEAN, site, layer)
        return last(
            oracle.run(CORRUPT, (*oracle.at(site, layer), lambda x: new.where(where(x), x)))
        )

    wanted = [patched("z", i, lambda z, h=h: oracle.of_head(z, h)) for i, h in [(0, 1), (1, 2)]]
    found = mwi.patch(model, CLEAN, CORRUPT, last, heads=[(0, 1), (1, 2)])
    close(found.by_game, torch.stack(wanted, 1))
    for site in ("mlp_out", "attn_out"):
        found = mwi.patch(model, CLEAN, CORRUPT, last, over=site, layers=[0], pos=4)
        close(found.by_game[:, 0], patched(site, 0, lambda _: torch.arange(7)[:, None] == 4))


def steering(model, oracle, close):
    z, o = oracle.acts(CLEAN, "z", 0), oracle.part(0, oracle.row.o)
    step = oracle.of_head(z, 1) * torch.linspace(-1, 1, z.shape[2])
    vector = o(step[None])[0] - o(0 * step[None])[0]
    with mwi.steer(model, layer=0, head=1, direction=vector):
        close(model(CLEAN), oracle.run(CLEAN, (o, "out", lambda out: out + vector)))


def edges(model, oracle, close):
    before, share = last(oracle.run(CLEAN)), torch.zeros(3, 1, 1, requires_grad=True)
    exact = torch.stack([before - last(oracle.cut(CLEAN, CORRUPT, edge)) for edge in EDGES], 1)
    found = mwi.patch_edges(model, CLEAN, CORRUPT, last, method="exact", edges=EDGES)
    close(found.by_game, exact, scale=before)
    with torch.enable_grad():
        sums = (last(oracle.cut(CLEAN, CORRUPT, edge, share)).sum() for edge in EDGES)
        slopes = torch.cat([-torch.autograd.grad(total, share)[0][:, 0] for total in sums], 1)
    found = mwi.patch_edges(model, CLEAN, CORRUPT, last, method="eap", edges=EDGES)
    close(found.by_game, slopes)
    for index in (1, 3):
        with mwi.ablate_edges(model, [EDGES[index]], CORRUPT):
            close(last(model(CLEAN)), before - exact[:, index], scale=before)
    with mwi.circuit(model, []).running(model, CORRUPT):
        close(model(CLEAN), oracle.run(CORRUPT))
        with mwi.steer(model, layer=0, head=1, direction=oracle.written(CLEAN, "a0.h1")[0, 0]):
            close(model(CLEAN), oracle.run(CORRUPT))  # as no edge is left to carry that


def decomposing(model, oracle, close):
    direction = torch.linspace(-1, 1, oracle.module.config.hidden_size)
    parts = mwi.decompose(model, CLEAN, direction=direction, layer=1)
    names = ["input", "a0.h1", "m0", "a1.h2"]
    wanted = torch.stack([oracle.written(CLEAN, name)[:, -1] @ direction for name in names], 1)
    close(parts.by_game[:, [parts.components.index(name) for name in names]], wanted)
    logits = oracle.run(CLEAN)
    close(
        mwi.decompose(model, CLEAN, token=3, against=7).by_game.sum(1), last(logits), scale=logits
    )
    close(mwi.logit_lens(model, CLEAN).logits[-1], logits[:, -1])


def neurons(model, oracle, close):
    unit = mwi.neuron(model, CLEAN, layer=1, index=3)
    close(unit.activations, (acts := oracle.acts(CLEAN, "mlp_post", 1))[..., 3], scale=acts)
    down, one = oracle.part(1, oracle.row.down), torch.eye(acts.shape[2])[3:4]
    written = (down(one) - down(0 * one))[0]
    if path := oracle.row.after[1]:
        written = written * oracle.part(1, path)(torch.full_like(written, 100))
    close(unit.w_out, written)
    assert "unembedding" in unit.tables
    wanted = last(oracle.run(CLEAN, (down, "in", lambda x: x * (1 - one))))
    found = mwi.ablate(model, CLEAN, last, kind="zero", over="neuron", layers=[1], neurons=[3])
    close(found.by_game[:, 0, 0], wanted)


def heads(model, oracle, close):
    pattern, direction = (
        oracle.patterns(CLEAN)[1, :, :, 2],
        torch.ones(oracle.module.config.hidden_size),
    )
    direction[::3] = -2
    parts = mwi.decompose(model, CLEAN, direction=direction, layer=1, within="a1.h2")
    close(parts.total, oracle.written(CLEAN, "a1.h2")[:, -1] @ direction)
    if not oracle.row.after[0]:  # where the head has no share of a bias
        close(parts.by_game[:, :-1].sum(1), parts.total)
    for side in "qk":  # the difference of two scores is that of two log-attentions
        scores = [mwi.decompose(model, CLEAN, site=side, layer=1, head=2, source=x) for x in (5, 6)]
        found = scores[0].by_game.sum(1) - scores[1].by_game.sum(1)
        wanted = (pattern[:, -1, 5] / pattern[:, -1, 6]).log()
        close(found, wanted, scale=torch.cat([wanted, scores[0].total]))
    tables = mwi.explain_head(model, CLEAN, layer=1, head=2).tables
    close(
        torch.tensor(tables["attention"]["value"][1]), pattern.diagonal(-1, 1, 2)[:, 1:].sum() / 21
    )
    constant = tables["inputs"].query("component == 'constant' and side == 'value'")["value"].item()
    assert oracle.row.after[0] or abs(constant) < 0.1


def graphs(model, oracle, close):
    graph, last_layer = (
        mwi.trace(model, CLEAN[0], token=3, against=7, measure=2),
        oracle.module.config.num_hidden_layers - 1,
    )
    logits, top = oracle.run(CLEAN[:1]), graph.df.iloc[0]
    close(torch.tensor(graph.lead), last(logits)[0], scale=logits)
    direct = mwi.decompose(model, CLEAN[0], token=3, against=7, within=f"m{last_layer}").by_game[
        0, :-1
    ]
    own = graph.df.query(f"layer == {last_layer} and pos == 6").sort_values("unit")
    close(torch.tensor(own["score"].to_numpy()), direct)
    kept = torch.ones(7, len(own))
    kept[int(top["pos"]), int(top["unit"])] = 0
    left = last(oracle.run(CLEAN[:1], (*oracle.at("mlp_post", int(top["layer"])), kept.mul)))[0]
    close(torch.tensor(graph.ablation["lead"][0]), left, scale=logits)


class Halves(torch.nn.Module):
    """A dictionary that rebuilds the positive half of an activation, and misses the rest."""

    def encode(self, x):
        return x.relu()

    def decode(self, units):
        return units


def latents(model, oracle, close):
    graph = mwi.trace(model, CLEAN[0], token=3, against=7, dictionaries={0: Halves()}, measure=2)
    top, acts = graph.df.dropna().iloc[0], oracle.acts(CLEAN[:1], "resid_post", 0)
    kept = torch.ones_like(acts)
    kept[0, int(top["pos"]), int(top["unit"])] = 0
    logits, left = (
        oracle.run(CLEAN[:1], (*oracle.at("resid_post", 0), x.mul)) for x in (kept**0, kept)
    )
    close(torch.tensor(top["effect"]), last(logits - left)[0], scale=logits)


CHECKS = [
    *(activations_and_probes, patterns, patching, steering, edges),
    *(decomposing, heads, neurons, graphs, latents),
]


def is_refused(family, check):
    return check in (neurons, graphs) and ROWS[family].down is None


def within(tolerance):
    def close(found, wanted, scale=None):
        size = float((wanted if scale is None else scale).abs().max())
        np.testing.assert_allclose(found.detach().float(), wanted.detach(), atol=tolerance * size)

    return close


CASES = [(family, form) for family in ROWS for form in FORMS]
CASES += [(x, f"{form} bfloat16") for x in ("llama", "gemma2") for form in FORMS[3:]]


def tier(family, form):
    """The quick tests have every family wrapped, and every form of Llama."""
    quick = form == "wrapped" or (family == "llama" and form in FORMS)
    return pytest.param(family, form, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize(("family", "form"), [tier(*case) for case in CASES])
@torch.no_grad()
def test_every_tool(family, form):
    model, oracle = in_form(family, form)
    for check in CHECKS:
        if is_refused(family, check):
            with pytest.raises(ValueError, match="mixture of experts"):
                check(model, oracle, None)
        else:
            check(model, oracle, within(0.15 if "bfloat16" in form else 2e-4))
    if form in ("wrapped", "HookedTransformer"):
        assert checked(model, CLEAN[:1], "this").is_fused == (family != "olmo2")


@torch.no_grad()
def test_a_pruned_model_is_the_model_that_its_masks_leave():
    module, plain = built("llama"), built("llama")
    for path, part in module.named_modules():
        if path.endswith("_proj"):
            prune.l1_unstructured(part, "weight", 0.5)
            part.weight_orig *= 1.5  # as a step of training would, which leaves `weight` stale
            plain.get_submodule(path).weight.copy_(part.weight_orig * part.weight_mask)
    for check in (steering, neurons, edges):
        check(mwi.wrap(module), Oracle(plain, ROWS["llama"]), within(2e-4))


@torch.no_grad()
def test_a_stream_that_is_narrowed_before_the_logits_is_patched_and_not_split():
    module = built("opt", word_embed_proj_dim=D // 2)
    patching(mwi.wrap(module), Oracle(copy.deepcopy(module), ROWS["opt"]), within(2e-4))
    with pytest.raises(ValueError, match="is not known to be one"):
        mwi.decompose(mwi.wrap(module), CLEAN, token=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family"),
    [("EleutherAI/pythia-70m", "gpt_neox"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "llama")],
)
@torch.no_grad()
def test_real_weights(name, family):
    from transformers import AutoModelForCausalLM

    module = downloaded(AutoModelForCausalLM, name).float().eval()
    if family == "llama":  # the checks read the first two layers, and the rest only cost time
        del module.model.layers[4:]
        module.config.num_hidden_layers = 4
    module.resize_token_embeddings(4096)  # the logits of the rarer tokens are most of the work
    model, oracle = mwi.wrap(module), Oracle(copy.deepcopy(module), ROWS[family])
    for check in CHECKS:
        check(model, oracle, within(5e-3))


@pytest.mark.parametrize("site", ["resid_pre", "z", "resid_mid", "mlp_in", "mlp_post", "mlp_out"])
@pytest.mark.parametrize("case", ["gpt2 HookedTransformer", "llama wrapped", "olmo2 wrapped"])
@torch.no_grad()
def test_an_edit_reaches_the_readers_of_cut_edges(case, site):
    """With each game as its own partner, cutting the edges from the input changes nothing."""
    model, _ = in_form(*case.split())
    cut = [f"input->{to}" for to in ("a1.h0<q>", "a1.h1<k>", "a1.h2<v>", "m1", "logits")]

    def edited():
        with mwi.edit(model, lambda x: x.flip(-1), layer=1, site=site):
            return model(CLEAN)

    wanted = edited()
    assert not torch.allclose(wanted, model(CLEAN), atol=0.01)
    with mwi.ablate_edges(model, cut, CLEAN):
        torch.testing.assert_close(edited(), wanted, atol=1e-4, rtol=0)


@torch.no_grad()
def test_what_cut_edges_cannot_honour_is_refused():
    model, _ = in_form("llama", "wrapped")
    left = torch.arange(7) >= torch.arange(3)[:, None]
    for replacement in ("zero", "mean"):
        with mwi.ablate_edges(model, EDGES[:1], CORRUPT, replacement=replacement):
            model(CLEAN, attention_mask=left.flip(1))
            with pytest.raises(ValueError, match="padded on the right"):
                model(CLEAN, attention_mask=left)
            with pytest.raises(ValueError, match="whole prompts"):
                model.generate(CLEAN, max_new_tokens=2)
            edit = mwi.edit(model, torch.zeros_like, layer=1, site="v")
            with edit, pytest.raises(ValueError, match="no edit of q, k, v"):
                model(CLEAN)


def test_the_manuals_table_is_this_suites():
    from scripts.support_table import table

    assert table() in (ROOT / "docs/models.md").read_text("utf-8")


@pytest.mark.parametrize("direct", [False, True])
def test_steering_holds_in_beam_search_with_a_direction_and_a_mask_for_each_prompt(direct):
    module, options = built("llama"), {"num_beams": 3, "max_new_tokens": 4, "do_sample": False}
    model = mwi.wrap(module)
    directions = 3 * torch.randn(3, D, generator=torch.Generator().manual_seed(0))
    where = torch.eye(7, dtype=torch.bool)[[2, 6, 4]]
    for pos in (None, where):
        with mwi.steer(model, layer=0, direction=directions, pos=pos):
            together = (module if direct else model).generate(CLEAN, **options)
        for game, (prompt, vector) in enumerate(zip(CLEAN, directions, strict=True)):

            def add(_, __, out, game=game, vector=vector, pos=pos):
                chosen = 1 if pos is None else pos[game, :, None] if out.shape[1] > 1 else 0
                return out + chosen * vector

            with module.model.layers[0].register_forward_hook(add):
                assert (
                    module.generate(prompt[None], **options)[0].tolist() == together[game].tolist()
                )
        assert not torch.equal(together, module.generate(CLEAN, **options))
    assert "generate" not in vars(module)


@torch.no_grad()
def test_pairs_of_unequal_length_are_patched_where_both_have_the_position():
    model, oracle = in_form("qwen3", "wrapped")
    clean, corrupt, close = [[4, 9, 5, 8, 11], [6, 7]], [[12, 5, 3], [9, 4, 13, 5]], within(2e-4)
    wanted, direct = [], []
    for good, bad in (map(torch.tensor, ([a], [b])) for a, b in zip(clean, corrupt, strict=True)):

        def put(source, acts):
            return torch.cat([acts[:, :-1], source[:, -1:]], 1)

        for into, (ours, theirs, layer) in ((wanted, (bad, good, 0)), (direct, (good, bad, 1))):
            source = oracle.acts(theirs, "mlp_out", layer)
            hook = (*oracle.at("mlp_out", layer), lambda x, source=source: put(source, x))
            into.append(last(oracle.run(ours, hook)))
        direct[-1] = last(oracle.run(good)) - direct[-1]
    found = mwi.patch(model, clean, corrupt, last, over="mlp", pos={"first": 0, "end": -1})
    close(found.by_game[:, 0, 1], torch.cat(wanted))
    assert found.source == pytest.approx(mwi.patch(model, clean, clean, last).before, abs=1e-4)
    options = {"pos": -1, "edges": ["m1->logits"]}
    found = mwi.patch_edges(model, clean, corrupt, last, method="exact", **options)
    close(found.by_game[:, 0], torch.cat(direct))
    estimate = mwi.patch(
        model, clean, corrupt, last, over="mlp", pos=-1, method="attribution", direction="noise"
    )
    found = mwi.patch_edges(model, clean, corrupt, last, method="eap", **options)
    close(found.by_game[:, 0], (estimate.before_by_game - estimate.by_game[:, 1]).float())
    for pos, message in [(None, "positions that both have"), (3, "pos chooses 0 tokens of one")]:
        with pytest.raises(ValueError, match=message):
            mwi.patch(model, clean, corrupt, last, pos=pos)


@torch.no_grad()
def test_a_mask_is_refused_where_it_marks_other_tokens_in_the_longer_game():
    model, long, short = mwi.wrap(built("llama")), [[4, 9, 5, 8], [6, 7, 3]], [[12, 5, 3], [9, 4]]

    def patched(clean, corrupt, pos):
        return mwi.patch(model, clean, corrupt, last, over="mlp", pos=pos).by_game

    second, ends = torch.tensor([[0, 1, 0], [1, 0, 0]]).bool(), mwi.prompts(model, short).last()
    assert torch.equal(patched(long, short, second), patched(long, short, [[1], [0]]))
    left = encoded(long, "left"), encoded(short, "left", 1)
    torch.testing.assert_close(patched(*left, torch.arange(4) == 3), patched(long, short, -1))
    with pytest.raises(ValueError, match="marks different positions in the two games of pair 0"):
        patched(long, short, ends)


def test_reading_a_pattern_changes_nothing_and_leaves_nothing():
    module = built("mistral")
    model, attention = mwi.wrap(module), module.model.layers[0].self_attn
    before = model(CLEAN)
    with mwi.edit(model, lambda scores: None, layer=1, site="resid_post"):
        scores = mwi.activations(model, [[4, 5, 6, 7, 8], [9, 3]], site="attn_scores")
    assert scores[0, 0, 4].isinf().sum() == 2 * HEADS  # the two keys that the window has passed
    assert torch.equal(model(CLEAN), before)
    assert "forward" not in vars(attention)


def test_roberta_takes_two_tokens_fewer_than_it_has_positions():
    import transformers

    config = transformers.RobertaConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    model = mwi.wrap(transformers.RobertaModel(config))
    tokens = mwi.prompts(model, torch.full((1, 511), 5))
    assert mwi.activations(model, tokens.tokens[:, :510]).shape[2] == 510
    with pytest.raises(ValueError, match="the context holds 510"):
        mwi.activations(model, tokens)
