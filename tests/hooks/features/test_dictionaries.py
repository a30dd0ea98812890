"""Scoring dictionaries where the true variables are planted, in superposition."""

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.metrics import f1_score
from torch import nn

import mwi
from mwi.inputs.splits import split

RNG = np.random.default_rng(0)
STATES = RNG.integers(3, size=(2000, 6))
MIX = torch.linalg.qr(torch.tensor(RNG.standard_normal((24, 18)))).Q.T.float()
ACTS = torch.eye(3)[STATES].flatten(1) @ MIX
TOKENS = np.arange(2000).reshape(200, 10)
LABEL = mwi.Target(STATES[TOKENS], TOKENS >= 0, "classes", tuple("xyz"), tuple("abcdef"))


def score(dictionary, **options):
    model = mwi.wrap(nn.Sequential(nn.Embedding.from_pretrained(ACTS)), sites=["0"])
    return mwi.score_dictionary(model, TOKENS, LABEL, dictionary, **options)


def values(result, arm="dictionary"):
    return result.df.query("arm == @arm").set_index("metric")["value"].to_dict()


class HalfTheTruth(nn.Module):
    def encode(self, acts):
        return (acts @ MIX[:9].T - 0.1).relu()


@pytest.mark.parametrize("dictionary", [MIX, -MIX.numpy(), lambda acts: acts @ MIX.T])
def test_the_true_dictionary_equals_the_probe_and_a_random_one_does_not(dictionary):
    result = score(dictionary)
    assert values(result, "probe") == {"recovered": 18, "coverage": 1, "rebuilt": 1}
    assert values(result).items() > values(result, "probe").items()
    assert values(result, "constant")["coverage"] == pytest.approx(0.5, abs=0.02)
    assert values(result, "random dictionary")["recovered"] < 5
    assert result.variables["unit"].tolist() == list(range(18))


def test_an_encoder_that_holds_half_the_variables():
    result = score(HalfTheTruth())
    assert values(result)["recovered"] == 9
    assert values(result)["rebuilt"] == pytest.approx(1 / 2 + 1 / 6, abs=0.04)
    assert set(result.variables.query("f1 == 1")["feature"]) == set("abc")
    assert max(max(trace.y) for trace in result.plot().data) == 1


@pytest.mark.parametrize("name", ["neurons", "pca"])
def test_each_f1_is_sklearns_on_the_held_out_games(name):
    pca = PCA(12).fit(ACTS)
    result = score(pca if name == "pca" else name)
    held_out = TOKENS[split(np.arange(200), 0.2, 0)[1]].ravel()
    units = (pca.transform(ACTS.numpy()) if name == "pca" else ACTS.numpy())[held_out]
    for index, row in result.variables.iterrows():
        said = (units[:, row["unit"]] > row["threshold"]) == (row["side"] == "above")
        assert row["f1"] == pytest.approx(f1_score(STATES[held_out, index // 3] == index % 3, said))


def test_an_saelens_autoencoder():
    import sae_lens

    sae = sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=24, d_sae=18))
    sae.W_enc.data = MIX.T.clone()
    assert values(score(sae))["recovered"] == 18


@pytest.mark.parametrize(
    ("dictionary", "message"),
    [
        (MIX.T, r"give \[unit, 24\]"),
        ("sae", "unknown"),
        (lambda x: x / 0, "NaN"),
        (torch.sum, "not"),
    ],
)
def test_a_bad_dictionary_is_named(dictionary, message):
    with pytest.raises(ValueError, match=message):
        score(dictionary)


def as_published(units, truth, later_units, later_truth):
    """Karvonen et al.'s two measures, written out with loops."""
    coverages, reconstructions = [], []
    for t in np.arange(10, dtype=np.float32) / 10:
        on, later = units > t * units.max(0), later_units > t * units.max(0)
        best, said = [], np.zeros_like(later_truth)
        for column, true in enumerate(truth.T):
            hits = [(unit & true).sum() for unit in on.T]
            best.append(max(2 * h / (n + true.sum()) for h, n in zip(hits, on.sum(0), strict=True)))
            for unit, h in enumerate(hits):
                if h >= 10 and h >= 0.95 * on[:, unit].sum():
                    said[:, column] |= later[:, unit]
        coverages.append(np.mean(best))
        reconstructions.append(f1_score(later_truth.ravel(), said.ravel()))
    return max(coverages), max(reconstructions)


@pytest.mark.parametrize("seed", range(3))
def test_karvonens_protocol_is_the_published_one(seed):
    noisy = MIX[3:] + 0.05 * torch.randn(15, 24, generator=torch.Generator().manual_seed(seed))
    result = score(noisy, protocol="karvonen", seed=seed)
    halves = [TOKENS[rows].ravel() for rows in split(np.arange(200), 0.5, seed)]
    truth, units = (STATES[..., None] == [1, 2]).reshape(2000, 12), (ACTS @ noisy.T).numpy()
    wanted = as_published(*(each[half] for half in halves for each in (units, truth)))
    assert (values(result)["coverage"], values(result)["reconstruction"]) == pytest.approx(wanted)
    assert 0.3 < wanted[1] < 0.99
    assert values(result, "probe") == {"coverage": 1, "reconstruction": 1}
    assert values(result, "constant")["reconstruction"] == 0
    assert len(result.variables) == 12


def test_the_usual_measures_equal_those_from_a_plain_hook(model, games):
    prefixes = [row[: 10 + game] for game, row in enumerate(games.tokens[:10].tolist())]
    pca = PCA(40, random_state=0).fit(mwi.activations(model, games, layers=[5]).flatten(0, 2))
    found = values(mwi.score_dictionary(model, prefixes, "board", pca, layer=5, holdout=0.5))

    def rebuilt(acts, hook):
        seen.append(acts[0].numpy())
        return torch.tensor(pca.inverse_transform(pca.transform(seen[-1])))[None].float()

    seen, losses = [], []
    held_out = [torch.tensor([prefixes[game]]) for game in split(np.arange(10), 0.5, 0)[1]]
    for hook in (lambda acts, hook: acts, rebuilt, lambda acts, hook: 0 * acts):
        with torch.no_grad(), model.hooks([("blocks.5.hook_resid_post", hook)]):
            each = [
                nn.functional.cross_entropy(model(t)[0, :-1], t[0, 1:], reduction="none")
                for t in held_out
            ]
        losses.append(float(torch.cat(each).mean()))
    acts, (clean, spliced, blank) = np.concatenate(seen), losses
    error = acts - pca.inverse_transform(pca.transform(acts))
    assert found["l0"] == 40
    assert found["explained_variance"] == pytest.approx(
        1 - (error**2).mean() / acts.var(0).mean(), abs=1e-4
    )
    assert (found["clean_loss"], found["spliced_loss"]) == pytest.approx((clean, spliced), abs=1e-4)
    assert found["loss_recovered"] == pytest.approx((blank - spliced) / (blank - clean), abs=1e-4)


def test_a_model_that_may_not_predict_the_next_token_gets_no_loss():
    assert {*values(score(PCA(12).fit(ACTS)))} & {"explained_variance", "spliced_loss"} == {
        "explained_variance"
    }


@pytest.mark.slow
@pytest.mark.parametrize("sparsity", [{"k": 6}, {"l1": 0.3}], ids=["k", "l1"])
def test_a_trained_sae_finds_planted_features_and_is_the_same_for_a_seed(sparsity):
    model = mwi.wrap(nn.Sequential(nn.Embedding.from_pretrained(ACTS)), sites=["0"])
    state, options = torch.get_rng_state(), {"units": 24, "rate": 0.01, **sparsity}
    sae = mwi.train_sae(model, TOKENS, samples=300_000, **options)
    assert torch.equal(state, torch.get_rng_state())
    found = score(sae, protocol="karvonen")
    assert (
        values(found)["reconstruction"]
        > 0.8
        > 0.5
        > values(found, "random dictionary")["reconstruction"]
    )
    with torch.inference_mode():
        twins = [mwi.train_sae(model, TOKENS[:3], samples=600, **options) for _ in range(2)]
    assert torch.equal(twins[0].W_enc, twins[1].W_enc)
