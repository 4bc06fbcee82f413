import csv
import json
from datetime import datetime

import numpy as np
import polars as pl
import pytest

from jaxdomain.errors import InputError
from jaxdomain.tables import check_output, write_table


def test_text_stays_text_in_csv_and_is_untouched_in_parquet(tmp_path):
    columns = {"=id": ["=1+1", "plain"], "cutoff": datetime(2024, 1, 2), "score": [-0.5, 1.0]}
    frame = pl.DataFrame(columns | {"embedding": np.eye(2, dtype=np.float32)})
    write_table(frame, tmp_path / "out.csv")
    write_table(frame, tmp_path / "new" / "out.parquet")
    header, first, second = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert (header[0], first[:3], second[0]) == ("'=id", ["'=1+1", "2024-01-02 00:00:00", "-0.5"], "plain")
    assert json.loads(first[3]) == [1, 0]
    assert pl.read_parquet(tmp_path / "new" / "out.parquet").equals(frame)


def test_an_unknown_ending_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"\.parquet or \.csv"):
        check_output(tmp_path / "scores.xlsx")
