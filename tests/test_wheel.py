import os
import subprocess
import sys
import zipfile

import pytest

from tests.test_docs import ROOT, examples

THEN = """
from mwi.cli import main
print(mwi.__file__)
main(["report", "classic", "--sample=5", "--probe-games=30"])
"""


@pytest.mark.slow
def test_the_readme_works_from_a_wheel_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.stat().st_size < 80e6
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    command = [sys.executable, "-c", "\n".join([*examples(ROOT / "README.md"), THEN])]
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    accuracy, path, *_ = subprocess.check_output(command, cwd=tmp_path, env=env, text=True).split(
        "\n"
    )
    assert float(accuracy) > 0.96
    assert path == str(tmp_path / "site/mwi/__init__.py")
    assert (tmp_path / "report.html").stat().st_size > 1e6
