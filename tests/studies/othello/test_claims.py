import shutil

import pytest

import mwi
from mwi.cli import main
from mwi.models.catalogue import DATA
from mwi.studies import suites
from mwi.studies.grid import Job
from mwi.studies.othello import claims
from scripts import claims_table


def test_the_stored_studies_are_those_of_the_shipped_models():
    jobs = [Job(**job) for job in suites._paper()[0]]
    wanted = {f"{job.name}/{study}-{job.n}.json" for job in jobs for study in job.studies}
    assert {f"{path.parent.name}/{path.name}" for path in DATA.glob("studies/*/*")} == wanted


def test_the_tables_beyond_the_paper_are_reported_without_training(tmp_path):
    keep = shutil.copytree(DATA / "beyond", tmp_path / "beyond")
    stored = sorted(keep.glob("*/*"))
    jobs = [Job(**job) for job in suites._beyond()]
    wanted = [keep / job.name / f"{study}-{job.n}.json" for job in jobs for study in job.studies]
    assert stored == sorted(wanted)
    assert main(["study", "beyond", "--keep", str(keep), "--out", f"{tmp_path}/b.html"]) == 0
    assert sorted(keep.glob("*/*")) == stored


def test_the_manual_gives_the_verdicts_that_follow_from_them():
    assert claims_table.table() in claims_table.PAGE.read_text("utf-8")


def test_a_verdict_goes_by_the_low_end_of_the_interval():
    (claim,) = [claim for claim in claims.CLAIMS if claim.study == "routing"]
    found = [claims._verdict(claim, low) for low in (0.7, 0.69, 0.29, float("nan"))]
    assert found == ["replicates", "partly", "not at this size", "not at this size"]


def test_a_version_1_study_opens_whole(request):
    study = mwi.load_study(request.config.rootpath / "tests/fixtures/v1/study.json")
    assert (study.name, study.settings["model"]) == ("cross-probes", "classic+delflank")
    assert [len(table) for table in study.tables.values()] == [8, 6, 32]
    assert len(study.plot("error").data) == 4


def test_a_study_replaces_a_study_and_no_file_of_another_kind(request, stored):
    study = mwi.load_study(request.config.rootpath / "tests/fixtures/v1/study.json")
    for path in (stored / "card.json", stored / "model.safetensors"):
        before = path.read_bytes()
        with pytest.raises(ValueError, match="is not replaced"):
            study.save(path)
        assert path.read_bytes() == before
    for _ in range(2):
        study.save(stored / "study.json")
    assert mwi.load_study(stored / "study.json").name == study.name
