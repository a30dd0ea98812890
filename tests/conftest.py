import gc
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

import mwi

if "PYTEST_XDIST_WORKER" in os.environ:  # before torch loads: each worker has one core
    os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def golden():
    folder = ROOT.parent / "shared" / "golden"
    if not folder.is_dir():
        pytest.skip("the reference games in ../shared/golden are not part of the repository")
    return folder


@pytest.fixture(scope="session")
def model():
    return mwi.load("classic-6x6")


@pytest.fixture(scope="session")
def probe():
    return mwi.load_probe("classic-6x6", "board")


@pytest.fixture(scope="session")
def games():
    return mwi.world("classic-6x6").sample(24, seed=0)


@pytest.fixture
def stored(tmp_path):
    """A copy of a very small 6x6 checkpoint and its probe, in version 1 of the formats."""
    return Path(shutil.copytree(ROOT / "tests/fixtures/v1/model", tmp_path / "model"))


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left alone with one at the end."""
    first = ("browser", "findings", "grid", "poker", "published", "scoreboard", "tutorials")
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in first)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all of torch and transformers


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


def pytest_make_parametrize_id(val, argname):
    """Bytes may hold a timestamp, and workers that collect different ids refuse to run."""
    return argname if isinstance(val, bytes) else None
