"""Which logs are pre-trained as catalogues whose items users seldom repeat. Nothing is trained here."""

import types

import jax
import numpy as np
import polars as pl
import pytest

import jaxdomain as jd
from jaxdomain.batch import Events
from jaxdomain.objectives.objective import ObjectiveBatch
from tests.synthetic import SHAPE

ITEMS = np.tile(np.arange(1100), 4)


def stage_for(folder, items, length=10, per_day=1, **sections):
    users, places = np.divmod(np.arange(len(items)), length)
    days = places // per_day
    log = pl.DataFrame({"user": users, "time": np.datetime64("2024-01-01") + days, "item": items})
    log.write_parquet(folder / "log.parquet")
    events = dict(path=str(folder / "log.parquet"), user="user", time="time", fields={"item": "category"})
    return jd.pretraining(jd.RunConfig(output=str(folder / "run"), events=events, **sections))


def test_a_large_catalogue_without_repeats_is_regularised(tmp_path):
    stage = stage_for(tmp_path, ITEMS)
    assert (stage.shape.input_dropout, stage.config.weight_decay, stage.config.keep_best) == (0.5, 0.25, False)
    assert len(stage.rows[0].targets["next_event"]) == 512


def test_long_sittings_are_not_pooled_and_more_events_need_less_dropout(tmp_path):
    stage = stage_for(tmp_path, np.tile(np.arange(1100), 80), length=200, per_day=5)
    assert stage.shape.anchoring.visit == 0 and 0.2 < stage.shape.dropout < 0.5


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_keys_that_were_set_stay(tmp_path, dropout):
    stage = stage_for(tmp_path, ITEMS, model={"dropout": dropout}, pretrain={"weight_decay": 0, "eval_share": 0})
    assert (stage.shape.dropout, stage.shape.embedding_dropout, stage.config.weight_decay) == (dropout, None, 0)
    assert stage.config.early_stopping_patience is None


@pytest.mark.parametrize("items", [np.repeat(ITEMS, 2), ITEMS % 500], ids=["repeats", "few items"])
def test_other_logs_are_trained_as_usual(tmp_path, items):
    stage = stage_for(tmp_path, items)
    assert (stage.shape.anchoring.item_part, stage.shape.dropout, stage.shape.anchoring.content_norm) == (None, 0, None)
    assert stage.config.keep_best and stage.config.early_stopping_patience is not None


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    """A model with its first weights, on a log in which each item is followed by the next."""
    folder = tmp_path_factory.mktemp("discovery")
    sections = dict(model=SHAPE | {"context": 24}, pretrain={"objectives": {"forecast": 0}, "eval_share": 0.4})
    stage = stage_for(folder, np.tile(np.arange(1100), 16), **sections)
    stage.save(stage.params, folder / "model")
    return types.SimpleNamespace(stage=stage, folder=folder, log=pl.read_parquet(folder / "log.parquet"))


@pytest.mark.slow
def test_the_blend_lifts_the_item_that_follows_above_the_models_own_choice(untrained):
    examples = pl.DataFrame({"user": np.arange(110)}).with_columns(cutoff=pl.date(2024, 1, 6))
    top = jd.load(untrained.folder / "model").recommend(untrained.log, examples, field="item", top=1, new=True)
    assert (top["item"] == 10 * top["user"] + 5).mean() > 0.08  # the pool holds about a fifth of all items


def test_held_out_users_add_no_relations(tmp_path):
    """Four users share each run of ten items, and its pairs need three of them."""
    stage = stage_for(tmp_path, ITEMS, pretrain={"eval_share": 0.3})
    (stock,) = stage.untrained.catalogue.values()
    held_out = stage.data.log.users[stage.held_out.users].cast(int).to_numpy()
    is_shared = np.bincount(held_out % 110, minlength=110) <= 1
    assert stock.relations.followers.nnz == 45 * is_shared.sum() < 45 * 110


@pytest.mark.slow
def test_pytorch_goes_on_with_the_same_recipe(untrained, cli, tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    pytest.importorskip("onnxscript")
    cli("export", untrained.folder / "model", "--output", tmp_path / "export", "--onnx")  # which compares all answers
    scorer = jd.load(tmp_path / "export")
    rows = scorer.pretraining_dataset(untrained.log)
    batch = torch.utils.data.default_collate([rows[0], rows[1]])
    assert batch["others"].shape[1] == 512
    batch["others"] = batch["input_ids"].clone()  # many of which the users have had

    arrays = {name: values.numpy() for name, values in batch.items()}
    in_jax = ObjectiveBatch(Events(*map(arrays.get, Events._fields)), {"next_event": arrays["others"]})
    total, weight, _ = jax.jit(untrained.stage.model.apply)({"params": untrained.stage.params}, in_jax)
    assert scorer.module.pretraining_loss(**batch).item() == pytest.approx(float(total / weight), rel=1e-4)

    for part in (scorer.module.model, scorer.module.anchored.dropout):
        scorer.module.eval()
        part.train()
        assert scorer.module.pretraining_loss(**batch) != scorer.module.pretraining_loss(**batch)
