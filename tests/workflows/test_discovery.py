"""Which logs are pre-trained as catalogues whose items users seldom repeat. Nothing is trained here."""

import numpy as np
import polars as pl
import pytest

import jaxdomain as jd

ITEMS = np.tile(np.arange(1100), 4)


def stage_for(folder, items, **sections):
    users, days = np.divmod(np.arange(len(items)), 10)
    log = pl.DataFrame({"user": users, "time": np.datetime64("2024-01-01") + days, "item": items})
    log.write_parquet(folder / "log.parquet")
    events = dict(path=str(folder / "log.parquet"), user="user", time="time", fields={"item": "category"})
    return jd.pretraining(jd.RunConfig(output=str(folder / "run"), events=events, **sections))


def test_a_large_catalogue_without_repeats_is_regularised(tmp_path):
    stage = stage_for(tmp_path, ITEMS)
    assert (stage.shape.embedding_dropout, stage.config.weight_decay) == (0.5, 0.1)
    assert len(stage.rows[0].targets["next_event"]) == 512


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_keys_that_were_set_stay(tmp_path, dropout):
    stage = stage_for(tmp_path, ITEMS, model={"dropout": dropout}, pretrain={"weight_decay": 0, "eval_share": 0})
    assert (stage.shape.dropout, stage.shape.embedding_dropout, stage.config.weight_decay) == (dropout, None, 0)
    assert stage.config.early_stopping_patience is None


@pytest.mark.parametrize("items", [np.repeat(ITEMS, 2), ITEMS % 500], ids=["repeats", "few items"])
def test_other_logs_are_trained_as_usual(tmp_path, items):
    stage = stage_for(tmp_path, items)
    assert (stage.shape.anchoring.item_part, stage.shape.dropout, stage.config.weight_decay) == (None, 0, 0.01)
    assert stage.config.keep_best and stage.config.early_stopping_patience == 3
