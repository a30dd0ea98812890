"""Checkpoints from outside mwi's wheel: on a stand-in for the hub, and in the zoo."""

import shutil
import subprocess
import sys
import zipfile
from functools import partial

import huggingface_hub
import pytest
import torch

import mwi
from mwi.models import catalogue
from tests import stand_ins

NAME, PROBE = catalogue.ZOO[0], "board.probe.safetensors"
TOKENS = mwi.world("classic-6x6").sample(2).tensor()


@pytest.fixture
def hub(stored, tmp_path, monkeypatch):
    files = {f"lab/{at}/{p.name}": p for at in ("one", "many/a+b") for p in stored.iterdir()}
    with stand_ins.hub(files) as (url, requests):
        options = {"endpoint": url, "cache_dir": tmp_path / "cache", "token": False}
        download = partial(huggingface_hub.hf_hub_download, **options)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield files, requests


def test_a_checkpoint_and_its_probe_open_from_the_hub_and_then_from_its_cache(
    hub, stored, monkeypatch
):
    assert torch.equal(mwi.load("hf://lab/one")(TOKENS), mwi.load(stored)(TOKENS))
    assert not any(PROBE in path for _, path in hub[1])
    probe = mwi.load_probe("hf://lab/one", "board")
    assert torch.equal(probe.weight, mwi.load_probe(stored, "board").weight)
    assert sum(method == "GET" for method, _ in hub[1]) == 3

    offline = partial(huggingface_hub.hf_hub_download, local_files_only=True)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    assert mwi.load_probe("hf://lab/one/", "board").fingerprint == probe.fingerprint
    with pytest.raises(FileNotFoundError, match="not in the cache"):
        mwi.load("hf://lab/many")


def test_a_repository_may_hold_several_in_folders(hub, stored):
    hub[0].update({key.replace("+", "%2B"): path for key, path in hub[0].items()})
    assert mwi.load("hf://lab/many/a+b").card == mwi.load(stored).card


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mwi.load("hf://lab"), "not of the form hf://user/repo"),
        (lambda: mwi.load("hf://lab/one/../two"), "not of the form hf://user/repo"),
        (lambda: mwi.load("hf://lab/many"), "hf://lab/many holds no card.json"),
        (lambda: mwi.load("hf://lab/one@v2"), "hf://lab/one@v2 holds no card.json"),
        (lambda: mwi.load_probe("hf://lab/one", "legal"), "has no legal.probe.safetensors; fit"),
    ],
)
def test_what_the_hub_lacks_is_named(hub, call, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        call()


def test_the_zoo_is_found_in_a_clone_or_installed_and_is_otherwise_asked_for(
    stored, tmp_path, monkeypatch, request
):
    clone = tmp_path / "clone"
    ignored = shutil.ignore_patterns("models")
    shutil.copytree(request.config.rootpath / "zoo", clone / "zoo", ignore=ignored)
    monkeypatch.setattr(catalogue, "_PACKAGE", clone / "mwi")
    with pytest.raises(FileNotFoundError, match="`make gpu` trains it"):
        mwi.load(NAME)
    shutil.copytree(stored, clone / "zoo/mwi_zoo/models" / NAME)
    fingerprint = mwi.load_probe(NAME, "board").fingerprint
    assert catalogue.name_of(fingerprint) == NAME

    monkeypatch.setattr(catalogue, "_PACKAGE", tmp_path / "site/mwi")
    with pytest.raises(FileNotFoundError, match=r"`pip install \./zoo`"):
        mwi.load(NAME)
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=clone / "zoo", check=True)
    zipfile.ZipFile(*tmp_path.glob("*.whl")).extractall(tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert mwi.load(NAME).card["fingerprint"] == fingerprint
    assert NAME in catalogue.shipped()
