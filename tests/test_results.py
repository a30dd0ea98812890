"""Every result has a table, a figure, a caption and a file."""

from html import escape

import numpy as np
import pandas as pd
import pytest

import mwi
from tests import surface

RESULTS = (
    *("evaluate", "probe.score", "evaluate_probe", "evaluate_probe.score", "patch", "procrustes"),
    *("dose_response", "score_dictionary", "score_edits", "study"),
)


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_explains_draws_and_saves_itself(name, tmp_path):
    result = surface.results()[name]
    assert isinstance(result, mwi.Result)
    assert type(result) is getattr(mwi, type(result).__name__)
    assert result.plot().data
    assert escape(result.caption.splitlines()[0]) in result._repr_html_()
    result.save(tmp_path / "result.json")
    again = mwi.load_study(tmp_path / "result.json")
    table = again.df if name == "study" else again.tables["all"]
    np.testing.assert_allclose(table["value"], result.df["value"], atol=1e-12)
    assert again.plot().data
    lines = (tmp_path / "result.json").read_text().splitlines()
    assert sum('"low": ' in line and '"high": ' in line for line in lines) >= len(result.df)


def test_names_stay_text_in_a_spreadsheet_and_in_html(tmp_path):
    result = mwi.Response(pd.DataFrame({"arm": ["=1+1", "<b>"], "value": [-1.0, 2.0]}))
    result.save(tmp_path / "a.CSV")
    assert (tmp_path / "a.CSV").read_text().splitlines()[1] == "'=1+1,-1.0"
    assert "<b>" not in result._repr_html_()
    with pytest.raises(ValueError, match="unknown kind of file"):
        result.save(tmp_path / "a.pkl")
