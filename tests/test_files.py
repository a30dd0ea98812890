"""Nothing is misread or lost: text, headers, locks, read-only installs and users' names."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st

import mwi
from mwi import reading
from mwi.models import agent_file
from mwi.models.catalogue import DATA
from mwi.reservoirs.policy import Policy

WORDS = st.sampled_from(["f5d6c3", "Müller", "Café", "1.", "Åsa", "\n", "moves,", "d dh p1 AsKs"])


@given(
    st.lists(WORDS, min_size=3),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]),
)
def test_text_reads_as_it_was_written(words, encoding):
    text = " ".join(words)
    found = reading.text(text.encode(encoding))
    assert found.encode("ascii", "replace") == text.encode("ascii", "replace")
    assert found == text or encoding == "cp1252"


@given(st.randoms(use_true_random=True))
def test_a_flipped_bit_in_a_header_is_noticed_or_changes_nothing(tmp_path_factory, rng):
    source = agent_file.locate("tyson1999")
    data, path = bytearray(source.read_bytes()), tmp_path_factory.mktemp("agent") / "a.safetensors"
    data[rng.randrange(8 + int.from_bytes(data[:8], "little"))] ^= 1 << rng.randrange(8)
    path.write_bytes(data)
    try:
        found = agent_file.read(path, Policy)
    except ValueError as error:
        assert "a.safetensors" in str(error)  # noqa: PT017
    else:
        assert found.reservoir.plain() == agent_file.read(source, Policy).reservoir.plain()


def test_a_card_that_has_changed_is_refused_and_one_without_a_digest_opens(tmp_path):
    for name in ("card.json", "model.safetensors"):
        (tmp_path / name).write_bytes((DATA / "models/classic-6x6" / name).read_bytes())
    card = json.loads((tmp_path / "card.json").read_text())
    (tmp_path / "card.json").write_text(json.dumps(card, indent=8, sort_keys=True))
    assert mwi.load(tmp_path).cfg.act_fn == "relu2"
    card["config"]["act_fn"] = "gelu"
    (tmp_path / "card.json").write_text(json.dumps(card))
    with pytest.raises(ValueError, match=r"card\.json is damaged"):
        mwi.load(tmp_path)
    del card["digest"]
    (tmp_path / "card.json").write_text(json.dumps(card))
    assert mwi.load(tmp_path).cfg.act_fn == "gelu"


def test_a_folder_that_is_being_trained_in_is_refused(tmp_path):
    with FileLock(tmp_path / ".lock"):
        with pytest.raises(ValueError, match="another run is being trained"):
            mwi.train_model("classic-6x6", tmp_path, preset="tiny", steps=1)
        with pytest.raises(ValueError, match="another run is being trained"):
            mwi.train_agent("lorenz", "CartPole-v1", tmp_path, steps=1)


def test_a_tilde_is_home(probe, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    probe.save("~/p.safetensors")
    world = mwi.world("holdem")
    world.write(world.sample(1), "~/h.phh")
    assert (len(world.read("~/h.phh")), mwi.load_probe("~/p.safetensors").label) == (1, "board")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["h.phh", "p.safetensors"]


@pytest.mark.slow
def test_games_are_sampled_where_numba_has_no_folder_for_its_cache():
    """Its one locator is told of no folder, as if none of the usual ones were writable."""
    env = os.environ | {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": "",
    }
    code = "import mwi; print(mwi.world('classic').sample(1).tokens.tolist())"
    found = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, check=True)
    assert json.loads(found.stdout) == mwi.world("classic").sample(1).tokens.tolist()


def test_a_users_names_stay_text_in_a_chart(model):
    named = {"<b>$x$</b>": 0, "a & b": -1}
    effects = mwi.patch(model, "c2 b2", "c2 d2", lambda x: x[:, -1, 1], over="resid", pos=named)
    assert list(effects.plot().data[0].x) == ["&lt;b>&#36;x&#36;&lt;/b>", "a &amp; b"]
    figure = mwi.world("classic-6x6").plot(np.ones(36), titles=["<i>"])
    assert figure.layout.annotations[0].text == "&lt;i>"
