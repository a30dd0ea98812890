import pytest


@pytest.fixture(autouse=True)
def no_world_outlives_its_test(monkeypatch):
    monkeypatch.setattr("mwi.worlds.registry.registered", {})
