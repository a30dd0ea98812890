"""The tests of a circuit, on the model whose circuit was planted."""

import numpy as np
import pytest

import mwi
from mwi.hooks.circuits.random_circuits import random_circuit
from mwi.scoring.tracks import planted


@pytest.fixture(scope="module")
def task():
    return mwi.scoreboard_tasks("circuits")["planted"]


def checked(task, edges, **options):
    return mwi.check_circuit(task.model, edges, task.clean, task.corrupt, task.metric, **options)


def test_the_planted_circuit_is_sufficient_and_a_spare_edge_is_found(task):
    found = checked(task, planted.EDGES, samples=19).df.set_index("test")
    assert found["p"]["sufficiency"] == 0.05
    assert found["statistic"]["sufficiency"] < 0.1
    spare = "a0.h3->m1"
    assert spare not in planted.EDGES
    padded = checked(task, [*planted.EDGES, spare], tests=["minimality"], samples=19)
    assert padded.edges["edge"][0] == spare
    assert not padded.df["passes"][0]


def test_half_a_circuit_is_not_equivalent_and_the_whole_model_is(task):
    assert not checked(task, planted.EDGES[:6], tests="equivalence").df["passes"][0]
    assert checked(task, task.edges, tests="equivalence").df["passes"][0]


def test_too_few_samples_decide_nothing(task):
    assert checked(task, planted.EDGES, tests="necessity", samples=3).df["passes"].isna().all()


@pytest.mark.slow
def test_p_values_of_random_circuits_are_uniform_or_larger(task):
    graph, rng = mwi.circuit(task.model, [])._graph, np.random.default_rng(0)
    circuits = ([graph.edges[i] for i in random_circuit(graph, 60, rng)] for _ in range(30))
    options = {"tests": "sufficiency", "samples": 4}
    p = [checked(task, edges, seed=i, **options).df["p"][0] for i, edges in enumerate(circuits)]
    assert 1 <= sum(x <= 0.2 for x in p) <= 12
    assert np.mean(p) > 0.45
