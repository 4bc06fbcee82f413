"""What a release stored must open in every later one. formats/N is a run on a made-up log, written in format N."""

import json
import pathlib
import shutil

import numpy as np
import polars as pl
import pytest

import jaxdomain as jd
from jaxdomain import storage
from jaxdomain.data import encode_log, open_store

FORMATS = sorted((pathlib.Path(__file__).parent / "formats").iterdir())


@pytest.fixture(params=FORMATS, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))


def test_the_current_format_has_a_stored_run():
    assert str(storage.FORMAT_VERSION) in [path.name for path in FORMATS]


def test_the_token_store_holds_what_its_tokenizer_gives(stored):
    tokenizer = jd.DomainTokenizer.load("run/tokens")
    expected = encode_log(jd.read_events("events.parquet", tokenizer.schema), tokenizer)
    np.testing.assert_equal(vars(open_store(pathlib.Path("run/tokens"))), vars(expected))


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["run/model", "export"])
def test_the_model_gives_the_scores_that_it_gave(stored, folder):
    if folder == "export":
        pytest.importorskip("transformers")
    scores = jd.load(folder).predict("events.parquet", "labels.parquet")["score"]
    np.testing.assert_allclose(scores, pl.read_parquet("scores.parquet")["score"], atol=1e-5)


@pytest.mark.slow
def test_the_checkpoint_resumes(stored):
    before = pathlib.Path("run/log.jsonl").read_text().splitlines()[:2]
    jd.run(jd.RunConfig.read("config.yaml", {"pretrain": {"max_steps": 3}}), "pretrain")
    after = pathlib.Path("run/log.jsonl").read_text().splitlines()
    assert after[:2] == before  # speeds included, so these steps were not repeated
    assert [record["step"] for record in map(json.loads, after) if record["stage"] == "pretrain"] == [1, 2, 3]
