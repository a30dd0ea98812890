"""Positive controls: at a small size, each study finds what a shipped model is known to hold.

Each is held to its own control too, so that a study that returned a constant would fail.
"""

import pytest

import mwi

pytestmark = pytest.mark.slow
SMALL = "classic+nomidflip-6x6"


def values(study, table, by="arm", where=None, pick="max"):
    rows = study.tables[table]
    return (rows.query(where) if where else rows).groupby(by)["value"].agg(pick)


def test_quality():
    alpha = values(mwi.study("quality", SMALL, n=12), "overall", "games", "metric == 'alpha'")
    assert min(alpha["classic"], alpha["nomidflip"]) > 0.95 > 0.1 > alpha["untrained model"]


def test_boards():
    right = values(mwi.study("boards", "classic+nomidflip", n=12), "accuracy", "probe")
    assert (
        min(right["classic"], right["nomidflip"]) > 0.9 > 0.75 > right["untrained model, classic"]
    )


def test_labels():
    right = values(mwi.study("labels", "classic-6x6", n=12), "board")
    assert right["probe"] > 0.95 > 0.75 > right.drop("probe").max()


def test_geometry():
    study = mwi.study("geometry", SMALL, n=12)
    cosine = values(study, "similarity", pick="mean")
    assert cosine["aligned"] > 0.98 > 0.96 > cosine["random rows, aligned"]
    assert values(study, "disagreement", "measure", pick="mean")["cosine"] < -0.5


def test_cross_probes():
    removed = values(mwi.study("cross-probes", SMALL, n=24), "removed", pick="mean")
    assert removed["cross probe"] > 0.7 > 0.2 > removed["random direction"]


def test_iago():
    alpha = values(mwi.study("iago", "classic+iago", n=12), "best")
    assert alpha["one rotation"] > 0.7 > 0.2 > max(alpha["random rotation"], alpha["no edit"])


def test_ambiguity():
    study = mwi.study("ambiguity", SMALL, n=16)
    assert values(study, "both boards, best")["both right"] > 0.5
    r2 = values(study, "identity, best")
    assert r2.drop("untrained model").item() > 0.3 > 0.05 > r2["untrained model"]
    assert values(study, "collapse gap")["gap"] > 0.5


def test_prior():
    """A model of Classic alone is sure of Classic, and the mixture's is not."""
    mixed = values(mwi.study("prior", SMALL, n=40), "belief")
    assert mixed["model"] == pytest.approx(mixed["exact posterior"], abs=0.1)
    pure = mwi.study("prior", mwi.load("classic-6x6"), n=40, world=SMALL)
    assert values(pure, "belief")["model"] < mixed["model"] - 0.2


def test_conflict():
    auc = values(mwi.study("conflict", SMALL, n=16), "best")
    assert auc["probe"] > 0.9 > 0.8 > auc["shuffled labels"]
    assert auc["probe"] > auc["untrained model"] + 0.1


def test_routing():
    study = mwi.study("routing", SMALL, n=16)
    found = study.tables["span"].set_index("arm")["value"]
    assert found.index[0].startswith("layer 6")
    assert found.iloc[0] > 0.5 > 0.1 > abs(found["median of the other heads"])
    assert values(study, "mlps", "layer").idxmax() == 5


def test_commitment():
    study = mwi.study("commitment", "classic+delflank", n=12)
    assert values(study, "committed")["model"] > 0.9
    belief = study.tables["belief"].dropna()["value"]
    assert belief.iloc[0] > 10 * belief.iloc[-1]  # in Classic, as DelFlank grows likelier
    closed = values(study, "best")
    assert closed["steered"] > 0.75 > closed["random direction"]
