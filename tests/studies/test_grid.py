import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import mwi
from mwi.studies import catalogue, suites
from mwi.studies.grid import Job

JOB = {"world": "classic-6x6", "presets": ["tiny"], "steps": 40, "studies": ["quality"], "n": 12}


def test_what_is_finished_is_not_run_again(stored, tmp_path, monkeypatch):
    jobs = [{"model": str(stored), "studies": ["quality"], "n": 12}]
    (first,) = mwi.run_grid(jobs, tmp_path / "grid")
    monkeypatch.setattr(catalogue, "study", None)
    (second,) = mwi.run_grid(jobs, tmp_path / "grid")
    assert first.df.equals(second.df)


def test_each_preset_goes_on_from_the_one_before(tmp_path):
    mwi.run_grid([JOB | {"presets": ["tiny", "tiny"], "steps": 2, "studies": []}], tmp_path)
    first, second = (mwi.load(folder).card for folder in sorted(tmp_path.glob("*/stage*")))
    assert (second["init"], second["revision"]) == (first["fingerprint"], 2)


@pytest.mark.slow
def test_a_killed_worker_goes_on_from_its_snapshot(tmp_path):
    psutil = pytest.importorskip("psutil")
    pytest.importorskip("ray")

    def kill_the_worker():
        deadline = time.monotonic() + 300
        while not list(tmp_path.glob("ray/*/stage0/resume.safetensors")):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        ours = psutil.Process().children(recursive=True)
        (worker,) = [p for p in ours if "_run_alone" in "".join(p.cmdline())]
        os.kill(worker.pid, signal.SIGKILL)

    with ThreadPoolExecutor() as pool:
        killed = pool.submit(kill_the_worker)
        (survivor,) = mwi.run_grid([JOB], tmp_path / "ray", address="local")
        killed.result()
    (unbroken,) = mwi.run_grid([JOB], tmp_path / "here")
    assert survivor.settings == unbroken.settings  # the fingerprint among them


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"studies": ["qualty"]}, "job 1: unknown study 'qualty'"),
        ({"world": "clasic"}, "job 1: unknown world"),
        ({"model": "classic"}, "either a model"),
        ({"presets": ["huge"]}, "use some of tiny"),
        ({"sed": 1}, "'sed'"),
        ({}, "an earlier job has the same model"),
    ],
)
def test_a_bad_job_is_refused_before_any_runs(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        mwi.run_grid([JOB, JOB | change], tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_missing_ray_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match=r"mwi\[ray\]"):
        mwi.run_grid([JOB], tmp_path, address="local")


def test_the_suites_hold_valid_and_distinct_jobs():
    jobs = [*suites._paper()[0], *suites._beyond()]
    assert len({Job(**job).name for job in jobs}) == len(jobs) > 6


@pytest.mark.parametrize(
    ("job", "has_gpu", "placed"),
    [
        (JOB, True, ("cuda", 1)),
        (JOB, False, ("cpu", 0)),
        (JOB | {"device": "cpu"}, True, ("cpu", 0)),
        ({"model": "classic"}, True, ("cpu", 0)),
        ({"model": "classic", "device": "cuda:3"}, True, ("cuda", 1)),
    ],
)
def test_a_job_asks_ray_for_just_the_gpus_that_it_uses(job, has_gpu, placed):
    settled, n_gpus = Job(**job).placed(has_gpu)
    assert (settled.device, n_gpus) == placed


def test_a_job_for_a_gpu_does_not_wait_for_ever_on_a_cluster_without_one():
    with pytest.raises(ValueError, match="Ray has no GPU"):
        Job(**JOB, device="cuda").placed(False)
