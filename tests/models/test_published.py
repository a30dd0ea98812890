"""The published models by name, against stand-ins that a local server hands out."""

import json
from functools import partial
from pathlib import Path

import huggingface_hub
import pytest
import torch

import mwi
from mwi.cli import main
from mwi.models.catalogue import PUBLISHED
from tests import stand_ins
from tests.families import mingpt_weights

MIXED, AUTHORS = "metaothello/classic+nomidflip", "aviralchawla/metaothello"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    files, cache = {}, tmp_path_factory.mktemp("cache")
    with stand_ins.hub(files) as (url, requests), pytest.MonkeyPatch.context() as patch:
        for name, options in {
            "hf_hub_download": {"endpoint": url, "cache_dir": cache, "token": False},
            "try_to_load_from_cache": {"cache_dir": cache},
        }.items():
            patch.setattr(huggingface_hub, name, partial(getattr(huggingface_hub, name), **options))
        patch.setenv("NO_PROXY", "127.0.0.1")

        def publish(address, state):
            files[address] = tmp_path_factory.mktemp("served") / "file"
            torch.save(state, files[address])

        yield publish, requests


@pytest.fixture(scope="module")
def mixed(server):
    state = stand_ins.mingpt("classic+nomidflip")
    assert len(state) == 141
    assert sum(w.numel() for key, w in state.items() if "mask" not in key) == 25_317_888
    server[0](f"{AUTHORS}/classic_nomidflip/epoch_250.ckpt", state)
    return mwi.load(MIXED)


def run(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_each_name_leads_to_its_own_file_and_a_world():
    assert len({(entry.repository, entry.file) for entry in PUBLISHED.values()}) == 8
    assert {len(mwi.world(entry.world).vocab) for entry in PUBLISHED.values()} == {61, 66}


def test_a_model_that_does_not_play_legally_is_refused_each_time_and_downloaded_once(server):
    publish, requests = server
    publish(f"{AUTHORS}/iago/epoch_250.ckpt", mingpt_weights(layers=1, vocab=66, context=59))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"does not play iago: its top move is legal only \d"):
            mwi.load("metaothello/iago")
    assert [method for method, path in requests if "/iago/" in path].count("GET") == 1
    with pytest.raises(ValueError, match="To download it again") as refusal:
        mwi.load("metaothello/iago")
    Path(str(refusal.value).rpartition("remove ")[2]).unlink()
    with pytest.raises(ValueError, match="does not play"):
        mwi.load("metaothello/iago")
    assert [method for method, path in requests if "/iago/" in path].count("GET") == 2


def test_a_file_that_cannot_be_had_says_where_it_is_and_what_to_do(server, monkeypatch, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["report", "metaothello/delflank"])
    assert (
        f"could not be downloaded from https://huggingface.co/{AUTHORS}" in capsys.readouterr().err
    )
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(FileNotFoundError, match="If you are offline"):
        mwi.load("metaothello/classic")
    with pytest.raises(FileNotFoundError, match="has no stored probes"):
        mwi.load_probe("othello-gpt", "board")


@pytest.mark.slow
def test_a_cached_model_needs_no_network_and_scores_as_its_source(mixed, server):
    before, games = len(server[1]), mwi.world("classic+nomidflip").sample(6)
    assert mwi.load(MIXED).card == mixed.card
    assert (len(server[1]), mixed.cfg.n_ctx) == (before, 59)
    source = mwi.evaluate(mwi.load("classic+nomidflip"), games).alpha
    assert mwi.evaluate(mixed, games).alpha == pytest.approx(source, abs=0.01)


@pytest.mark.slow
def test_the_routing_study_finds_the_head_that_the_stand_in_was_given(mixed, capsys, tmp_path):
    options = ["--model", MIXED, "--sample", 12, "--out", tmp_path / "routing.html"]
    (study,) = run(capsys, "study", "routing", *options)["studies"]
    (rows,) = [panel["df"] for panel in study["panels"] if panel["key"] == "span"]
    assert rows[0]["arm"].startswith("layer 5")
    assert rows[0]["low"] > 0.05 > abs(rows[-1]["value"])  # the last is the median head


@pytest.mark.slow
def test_othello_gpt_is_reported_and_explored_in_its_own_tokens(server, capsys, tmp_path):
    address = "NeelNanda/Othello-GPT-Transformer-Lens/synthetic_model.pth"
    server[0](address, stand_ins.othello_gpt(tmp_path))
    options = ["--sample", 4, "--probe-games", 40, "--out", tmp_path / "report.html"]
    found = run(capsys, "report", "othello-gpt", *options)
    assert found["world"] == "classic-61"
    assert found["top1_legal"] > 0.95
    assert max(found["probe_accuracy"]) > max(found["probe_untrained_accuracy"]) + 0.15
    model, games = mwi.load("othello-gpt"), mwi.world("classic-61").sample(8)
    probe = mwi.train_probe(model, games, "board")
    assert "classic-61" in mwi.explore(model, games, probe=probe, move=59).code


@pytest.mark.parametrize("other", ["nomidflip", "delflank", "iago"])
@pytest.mark.slow
def test_every_study_takes_a_context_of_59(other, tmp_path):
    """On a model of the published layout that is only small."""
    world = f"classic+{other}"
    torch.save(mingpt_weights(layers=2, d=16, vocab=66, context=59), tmp_path / "gpt.ckpt")
    model = mwi.load(tmp_path / "gpt.ckpt", world=world, n_heads=2)
    names = {"delflank": ["commitment", "cross-probes"], "iago": ["iago", "geometry"]}
    every = ["quality", "boards", "geometry", "ambiguity", "prior", "conflict", "routing", "labels"]
    for name in names.get(other, every):
        assert mwi.study(name, model, n=12).df["value"].notna().mean() > 0.3
