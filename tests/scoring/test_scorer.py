"""The Python interface from end to end, and the properties of its scores."""

import datetime
import json
import types

import jax
import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import jaxdomain as jd
from jaxdomain import training
from jaxdomain.saved import SavedModel
from tests.synthetic import CUTOFFS, HEAD, SCHEMA, fit_tokenizer, make_events, make_labels, model_config, write_run

pytestmark = pytest.mark.slow

EVENTS, LABELS = make_events(), make_labels()


def train(layout, events, output=None):
    length = 8 if layout == "event" else 64
    tokenizer = fit_tokenizer(layout, events, holdout=LABELS)
    rows = jd.prepare_clm_dataset(events, tokenizer, length, holdout=LABELS)
    steps = dict(
        max_steps=4, per_device_batch_size=2, gradient_accumulation_steps=1, learning_rate=1e-2, output_dir=output
    )
    config = model_config(tokenizer, field_slots=(1,))  # as from a preset, which knows nothing of the tokenizer
    pretrained = jd.pretrain_domain_model(
        jd.DomainTransformerForCausalLM(config), tokenizer, rows, jd.TrainConfig(**steps)
    )
    examples = jd.prepare_finetune_dataset(events, LABELS, tokenizer, max_length=length, share_rows=True)
    mode = "full" if layout == "event" else "lora"
    settings = jd.FinetuneConfig(
        **steps, head_first_steps=0, head_learning_rate=3e-2, mode=mode, lora_rank=2, cross_l2=0.1
    )
    run = jd.finetune_domain_model(
        jd.JointFusionModel(config, jd.HeadConfig(**HEAD)), examples, settings, pretrained=pretrained
    )
    scores = run.scorer.predict(events, LABELS)
    return types.SimpleNamespace(**locals())


@pytest.fixture(scope="module", params=["event", "flat"])
def trained(request, tmp_path_factory):
    return train(request.param, EVENTS, tmp_path_factory.mktemp("run"))


def test_scores_come_in_the_examples_order(trained):
    assert trained.scores.drop("score", "caveat").equals(LABELS.select("card", "cutoff"))
    assert trained.scores["score"].is_between(0, 1).all() and trained.scores["score"].std() > 1e-3


def test_the_log_holds_the_runs_records(trained):
    records = [json.loads(line) for line in (trained.output / "log.jsonl").read_text().splitlines()]
    assert records == trained.pretrained.history + trained.run.history
    assert [(record["stage"], record["step"]) for record in records] == [
        (stage, step) for stage in ("pretrain", "finetune") for step in (1, 4)
    ]


def test_an_example_scores_the_same_alone_in_shards_in_evaluation_and_reloaded(trained):
    expected, scorer = trained.scores["score"].to_numpy(), jd.load(trained.output / "model")
    backwards = scorer.predict(jd.read_events(EVENTS, SCHEMA, shard_events=400), LABELS.reverse())
    np.testing.assert_allclose(backwards["score"].reverse(), expected, atol=1e-5)
    for index in (1, 50, 119):
        alone = scorer.predict(EVENTS.filter(card=LABELS["card"][index]), LABELS[index])
        assert alone["score"][0] == pytest.approx(expected[index], abs=1e-5)

    valid = trained.examples.indices("valid")
    labels, record = LABELS["label"].to_numpy()[valid], trained.run.history[-1]
    assert record["eval_auc"] == pytest.approx(roc_auc_score(labels, expected[valid]), abs=1e-5)
    assert record["eval_loss"] == pytest.approx(-np.log(np.abs(1 - labels - expected[valid])).mean(), abs=1e-5)


def test_the_rows_of_training_give_the_scores_of_predict(trained):
    backend, rows = trained.run.scorer.backend, trained.examples.rows(np.arange(len(LABELS)))
    logits = training.map_rows(
        lambda params, batch: backend.model.apply({"params": params}, *batch[:3]), backend.params, rows, 64
    )
    scores = np.asarray(jax.nn.sigmoid(rows.windows.by_example(logits))).mean(axis=(1, 2))
    np.testing.assert_allclose(scores, trained.scores["score"], atol=1e-5)


def test_events_at_or_after_a_test_cutoff_change_neither_its_score_nor_anything_fitted(trained):
    test = LABELS.filter(split="test")
    later = make_events(seed=1).filter(pl.col("card").is_in(test["card"].implode()))
    later = later.with_columns(date=pl.lit(CUTOFFS[0]), amount=pl.lit(-1e6), kind=pl.lit("new"))
    again = train(trained.layout, pl.concat([EVENTS, later]))
    assert again.run.scorer.saved.digest() == SavedModel.load(trained.output / "model").digest()
    difference = (again.scores["score"] - trained.scores["score"]).abs()
    may_see = (LABELS["split"] == "test") & (LABELS["cutoff"] > CUTOFFS[0])
    assert difference.filter(~may_see).max() < 1e-6 < difference.filter(may_see).min()


def test_a_long_history_loses_its_oldest_events(trained):
    history = make_events(1, seed=4, longest=400)
    assert len(history) > 100
    embeddings = [
        trained.run.scorer.embed(history.with_columns(amount=history["amount"].clone().scatter(row, -999.0)))[
            "embedding"
        ].to_numpy()
        for row in (0, 1, len(history) - 1)
    ]
    np.testing.assert_array_equal(embeddings[0], embeddings[1])
    assert np.abs(embeddings[0] - embeddings[2]).max() > 1e-4


def test_no_events_an_unseen_category_and_a_missing_amount_get_finite_scores(trained):
    events = [
        {
            "card": "new",
            "date": CUTOFFS[0] - datetime.timedelta(1),
            "amount": None,
            "shop": "新",
            "kind": "?",
            "size": 1,
        }
    ]
    examples = pl.DataFrame(
        {"card": ["new", "absent"], "cutoff": CUTOFFS[0], "age": [None, 1e30], "region": ["west", None]}
    )
    assert trained.run.scorer.predict([events], examples)["score"].is_finite().all()


def test_embed_without_examples_gives_each_users_whole_history(trained):
    scorer = jd.load(trained.output / "pretrained")
    whole, later = scorer.embed(EVENTS), scorer.embed(EVENTS, cutoff="2024-04-01")
    assert whole["card"].to_list() == EVENTS["card"].unique(maintain_order=True).to_list()
    assert whole["cutoff"].is_null().all()
    np.testing.assert_array_equal(whole["embedding"].to_numpy(), later["embedding"].to_numpy())
    with pytest.raises(jd.InputError, match="only pre-trained"):
        scorer.predict(EVENTS, LABELS)


def test_a_missing_feature_is_refused(trained):
    with pytest.raises(jd.InputError, match="frame: age"):
        trained.run.scorer.predict(EVENTS, LABELS.drop("age"))
    with pytest.raises(jd.InputError, match="needs the features age, region"):
        trained.run.scorer.predict(EVENTS, cutoff="2024-03-01")


def test_lora_changes_the_layers_matrices_alone_and_full_changes_all(trained):
    before, after = trained.pretrained.params["transformer"], trained.run.params["transformer"]
    for (path, old), new in zip(jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True):
        assert np.array_equal(old, new) == (trained.mode == "lora" and path[-1].key != "kernel")


def test_a_model_keeps_its_rule_and_marks_the_users_whom_that_leaves_out(tmp_path):
    rule = {"target": "no_event", "every": "14d", "active_within": "14d"}
    labels = {"path": None, "use_features": None, "rule": rule, "horizon": "14d"}
    brief = {"max_steps": 1, "head_first_steps": 0, "mode": "frozen"}
    jd.run(jd.RunConfig.read(write_run(tmp_path, labels=labels, pretrain={"max_steps": 1}, finetune=brief)), "finetune")
    scorer, cutoff = jd.load(tmp_path / "run/model"), CUTOFFS[-1]
    assert scorer.saved.config.labels.horizon == "14d"
    scores = scorer.predict(EVENTS, cutoff=cutoff)
    recent = EVENTS.filter(pl.col("date").is_between(cutoff - datetime.timedelta(14), cutoff, closed="left"))
    assert set(scores.filter(pl.col("caveat").is_null())["card"]) == set(recent["card"])
    assert "inactive" in scores["caveat"]
