import dataclasses
import functools
import html.parser
import json
import types

import numpy as np
import polars as pl
import pytest

from jaxdomain.errors import InputError, RunError
from jaxdomain.evaluation import Rivals, RunDescription, ScoredExamples, assess, paired_interval, render_report
from jaxdomain.evaluation.acting import lift
from jaxdomain.evaluation.baseline import plan_boosting
from jaxdomain.evaluation.binning import bin_features
from jaxdomain.evaluation.breakdown import Comparison, calibration
from jaxdomain.evaluation.groups import histories, measure_groups, periods, segments
from jaxdomain.evaluation.importance import MAX_GIVEN
from jaxdomain.tasks import Task
from jaxdomain.tasks.metrics import auc

TASKS = ["binary", "multiclass", "regression"]
ODD = "_$\\frac{$ <script>alert(1)</script> {{ 7 * 7 }} 店舗 🛒"
METRIC = {"binary": "auc", "multiclass": "accuracy", "regression": "rmse"}


@dataclasses.dataclass
class Run:
    """All that `assess` takes."""

    examples: ScoredExamples
    rivals: Rivals
    description: RunDescription
    shuffled: types.SimpleNamespace

    def assess(self, **changes):
        """With some fields of the examples, the rivals or the description changed."""
        parts = [
            dataclasses.replace(part, **{key: changes.pop(key) for key in vars(part).keys() & changes.keys()})
            for part in (self.examples, self.rivals, self.description)
        ]
        assert not changes
        return assess(*parts, self.shuffled)


def make(task, size=900, *, sees=("signal", "hidden"), extra=None):
    """The label follows the feature `signal` and a field `hidden`; the model is ideal for those that it `sees`."""
    rng = np.random.default_rng(0)
    causes = {"signal": 1.5 * rng.normal(size=size), "hidden": 1.5 * rng.normal(size=size)}

    def outputs(values):
        total = sum((values[name] for name in sees), np.zeros(len(values["signal"])))[:, None]
        odds = np.exp(total * [-1, 0, 1])
        return {"binary": 1 / (1 + np.exp(-total)), "multiclass": odds / odds.sum(1, keepdims=True)}.get(task, total)

    total = causes["signal"] + causes["hidden"]
    labels = {
        "binary": (total + rng.logistic(size=size) > 0).astype(int),
        "multiclass": (total[:, None] * [-1, 0, 1] + rng.gumbel(size=(size, 3))).argmax(1),
        "regression": total + rng.normal(size=size),
    }[task]
    groups = np.arange(size) // 3
    splits = np.array(["train", "train", "valid", "test", "test"])[groups % 5]
    sample = np.flatnonzero(splits == "valid")

    def shuffled(names):
        return outputs({name: np.roll(values[sample], name in names) for name, values in causes.items()})

    features = {
        "signal": causes["signal"],
        ODD: rng.choice(["a", "b", None], size).tolist(),
        "^id.*$": [f"id {number}" for number in range(size)],
        "empty": pl.Series([None] * size, dtype=pl.Float64),
        "no text": pl.Series([None] * size, dtype=pl.String),
        "wild": rng.choice([np.inf, -np.inf, np.nan, 1e300, 0.0], size),
    }
    history = [{"stage": "pretrain", "step": step, "loss": 9 / step} for step in (1, 2, 3)]
    history += [{"stage": "pretrain", "step": step, "eval_loss": 3, f"eval_loss/{ODD}": 6 / step} for step in (2, 3)]
    history += [{"stage": "pretrain", "step": 3, f"eval_base_loss/{ODD}": 4}]
    history += [{"stage": "pretrain", "step": 3, "objective/forecast": 2, "eval_objective/forecast": 2.5}]
    history += [{"stage": "finetune", "step": 1, "loss": float("nan"), f"eval_{METRIC[task]}": 0.7}]
    classes = {"binary": ["no", ODD], "multiclass": ["low", ODD, "high"], "regression": []}[task]
    examples = ScoredExamples(
        task=Task.named(task).replace(classes=classes),
        labels=labels,
        scores=np.where(splits[:, None] == "train", np.nan, outputs(causes)),
        splits=splits,
        users=groups,
        weights=np.ones(size),
        cutoffs=np.datetime64("2024-01-01", "us") + np.arange(size) % 3 * np.timedelta64(31, "D"),
        history_lengths=rng.integers(0, 30, size),
        segments=pl.DataFrame({ODD: np.where(groups % 2, ODD, "other")}),
    )
    rivals = Rivals(
        features=pl.DataFrame(features | (extra(labels) if extra else {})),
        without_transformer=outputs(causes | {"hidden": np.zeros(size)}),
    )
    facts = {ODD: {ODD: ODD, "items": np.int64(12345), "when": np.datetime64("2024-01-01", "ns")}}
    shuffles = types.SimpleNamespace(
        sample=sample,
        fields=[ODD, "hidden"],
        time="when",
        sources={"wild": ODD},
        with_fields_shuffled=shuffled,
        with_histories_swapped=lambda: shuffled(["hidden"]),
        with_features_shuffled=shuffled,
    )
    description = RunDescription(title=ODD, question=ODD, facts=facts, warnings=[ODD], history=history)
    return Run(examples, rivals, description, shuffles)


class Page(html.parser.HTMLParser):
    def __init__(self, metrics):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(render_report(json.loads(json.dumps(metrics, allow_nan=False))))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@functools.cache
def winner(task):
    return make(task).assess()


@pytest.mark.parametrize("task", TASKS)
def test_a_model_that_knows_more_wins(task):
    metrics = winner(task)
    test, name = metrics["test"], METRIC[task]
    assert metrics["outcome"] == "win" and metrics["verdict"].startswith("The model beat")
    assert test["difference"] == pytest.approx(test[name] - test["baseline"][name])
    assert test["interval"][0] < test["difference"] < test["interval"][1]
    assert metrics["warnings"] == [ODD]
    assert [metrics["importance"][kind][0]["name"] for kind in ("fields", "features")] == ["hidden", "signal"]
    assert metrics["importance"]["fields"][1]["harm"] == 0
    assert metrics["field_loss"] == [{"name": ODD, "first": 3, "last": 2, "best": 3, "base": 4}]
    columns = {row["name"]: row["harm"] for row in metrics["importance"]["columns"]}
    assert set(list(columns)[:2]) == {"hidden", "signal"} and columns["when"] == 0 and "wild" not in columns
    assert metrics["curves"]["pretrain"]["eval_objective/forecast"] == [[3, 2.5]]


@pytest.mark.parametrize("task", TASKS)
def test_the_head_alone_is_compared_on_the_same_users(task):
    run, metrics = make(task), winner(task)
    for split in ("valid", "test"):
        arrays = (run.examples.labels, run.examples.scores, run.rivals.without_transformer, run.examples.users)
        expected = paired_interval(task, *(array[run.examples.splits == split] for array in arrays))
        alone = metrics[split]["without_transformer"]
        found = [alone[METRIC[task]], alone["difference"], *alone["interval"]]
        assert found == pytest.approx([expected["theirs"], expected["difference"], *expected["interval"]])
    assert metrics["transformer_verdict"].startswith("The Transformer helps")


def test_a_transformer_that_adds_nothing_or_harms_is_called_so():
    tie = make("regression", sees=["signal"]).assess()
    assert tie["transformer_verdict"].startswith("The Transformer makes no clear difference")
    loss = make("regression", sees=()).assess(without_transformer=make("regression").examples.scores)
    assert loss["transformer_verdict"].startswith("The Transformer makes the model worse")


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_the_page_needs_no_network_and_keeps_the_users_text_as_text(task):
    metrics = winner(task)
    page = Page(metrics)
    assert "script" not in page.tags and page.text.count(ODD) >= 13
    assert page.links and all(link.startswith("data:image/svg+xml") for link in page.links)
    assert metrics["verdict"] in page.text and "12,345" in page.text
    order = [metrics["frequency"], metrics["verdict"], "top 10%", "Where it works", "leans on", "Learning curves"]
    assert sorted(order, key=page.text.index) == order
    assert metrics["transformer_verdict"] in page.text and "Pre-training: forecast objective" in page.text


@pytest.mark.parametrize("task", TASKS)
def test_when_the_trees_win_the_verdict_says_so_first(task):
    metrics = make(task, sees=()).assess()
    assert metrics["outcome"] == "loss" and metrics["verdict"].startswith("The boosted trees beat the model")


def test_an_equal_model_is_too_close_to_call():
    run = make("binary", sees=["signal"])
    assert run.assess(features=pl.DataFrame([run.rivals.features["signal"]]))["verdict"].startswith("Too close to call")


@pytest.mark.parametrize("task", TASKS)
def test_a_feature_that_gives_the_label_away_is_named(task):
    def leaks(labels):
        return {"outcome": np.exp(3.0 * labels), "status": [f"code {round(2 * label)}" for label in labels]}

    metrics = make(task, extra=leaks).assess()
    assert {leak["feature"] for leak in metrics["leaks"]} == {"outcome", "status"}
    assert "'outcome'" in metrics["warnings"][1]


def test_the_trees_learn_from_more_categories_than_they_have_codes():
    def shops(labels):
        return {"shop": [f"{label} {number % 101}" for number, label in enumerate(labels)]}

    assert make("binary", 3000, extra=shops).assess()["test"]["baseline"]["auc"] > 0.97


def test_columns_for_the_trees_alone_reach_them_and_nothing_else():
    run = make("binary", 3000)
    items = [f"{label} {number % 101}" for number, label in enumerate(run.examples.labels)]
    metrics = run.assess(tree_features=pl.DataFrame({"item": items}))
    assert metrics["test"]["baseline"]["auc"] > 0.97 and metrics["baseline"]["tree_features"] == 1
    assert not metrics["leaks"] and "item" not in [row["name"] for row in metrics["importance"]["features"]]


def test_a_large_category_tells_its_frequency_but_nothing_of_the_users_own_examples():
    run = make("binary")
    is_shared = run.examples.users % 3 == 0
    column = pl.DataFrame({"item": np.where(is_shared, "shared", run.examples.users.astype(str))})
    frequency, mean = bin_features(column, run.examples).codes.T
    assert frequency[is_shared].min() > frequency[~is_shared].max()
    assert np.ptp(frequency[~is_shared]) == np.ptp(mean[~is_shared]) == 0


def test_a_large_table_gets_one_model_with_longer_steps():
    assert plan_boosting(20_000, 100, 1) == [(6, 100, 1.0), (16, 30, 1.0)]
    assert plan_boosting(100_000, 400, 1) == [(32, 30, 1.5)]


def test_the_trees_follow_the_weights_and_never_see_test_labels():
    run = make("binary")
    flipped = (run.examples.users % 2 == 0) & (run.examples.splits == "train")
    labels = np.where(flipped | (run.examples.splits == "test"), 1 - run.examples.labels, run.examples.labels)
    weights = np.where(flipped, 1e-9, 1e-3)
    metrics = run.assess(labels=labels, weights=weights)
    assert metrics["valid"]["baseline"]["auc"] > 0.68 and metrics["test"]["baseline"]["auc"] < 0.32


def test_many_features_cost_few_shuffles_and_copies_do_not_crowd_others_out():
    run, calls = make("regression"), []
    rng, signal = np.random.default_rng(1), run.rivals.features["signal"].to_numpy()
    columns = {f"copy {number}": signal for number in range(60)} | {"weak": run.examples.labels + rng.normal(0, 6, 900)}

    def shuffle(names):
        calls.append(names)
        return run.examples.scores[run.shuffled.sample]

    run.shuffled.with_features_shuffled = shuffle
    metrics = run.assess(features=pl.DataFrame(columns))
    assert len(calls) == MAX_GIVEN + 2 and calls[1] == ["weak"]
    assert len(metrics["importance"]["features"]) + metrics["importance"]["other_features"]["count"] == 61


def test_without_test_examples_nobody_is_said_to_win():
    run = make("binary")
    metrics = run.assess(splits=np.where(run.examples.splits == "test", "valid", run.examples.splits))
    assert metrics["valid"]["interval"][0] > 0
    assert metrics["outcome"] == "unknown" and metrics["verdict"].startswith("No verdict without test examples")
    assert metrics["transformer_verdict"].startswith("It takes test examples")


@pytest.mark.slow
def test_a_bare_run_reports_on_valid_and_says_what_is_lacking():
    run = make("binary")
    metrics = run.assess(
        splits=np.where(run.examples.splits == "test", "valid", run.examples.splits),
        cutoffs=np.full_like(run.examples.cutoffs, "NaT"),
        history_lengths=0 * run.examples.history_lengths,
        features=pl.DataFrame(),
        without_transformer=None,
        history=[],
        facts={},
        synthetic=True,
    )
    assert "test" not in metrics and metrics["valid"]["baseline"]["auc"] == 0.5
    assert "a constant guess" in metrics["verdict"] and "also chose" in metrics["verdict"]
    assert "without_transformer" not in metrics["valid"] and metrics["transformer_verdict"] is None
    assert "synthetic" in Page(metrics).text


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_a_handful_of_examples_gets_no_verdict(task):
    run = make(task, 15)
    labels = np.where(run.examples.splits == "test", 0, run.examples.labels)
    labels = np.where(run.examples.splits == "train", np.arange(15) % 2, labels)  # a class is absent from training
    metrics = run.assess(labels=labels, history=[], cutoffs=run.examples.cutoffs[[0] * 15])
    assert metrics["outcome"] == "unknown" and metrics["verdict"] in Page(metrics).text


def test_evidence_that_cannot_be_judged_is_refused():
    with pytest.raises(InputError, match="valid examples"):
        make("binary").assess(splits=np.full(900, "train"))
    with pytest.raises(RunError, match="not finite"):
        make("binary").assess(scores=np.full((900, 1), np.nan))


def test_breakdowns_of_a_perfect_and_a_constant_model():
    labels = (np.arange(200) % 5 == 0).astype(float)
    split = Comparison(Task.named("binary"), labels, labels[:, None], np.full((200, 1), 0.2), np.ones(200))
    users = np.arange(200)
    rows = {row["top"]: (row["model"], row["baseline"]) for row in lift(split, users)}
    assert rows[0.1] == pytest.approx((5, 1)) and rows[0.5] == pytest.approx((2, 1))
    assert calibration(split)["baseline"] == [pytest.approx({"examples": 200, "predicted": 0.2, "observed": 0.2})]

    quarters = periods(np.datetime64("2023-01-01") + 3 * np.arange(200))
    assert [group.name for group in quarters[:2]] == ["2023 Q1", "2023 Q2"]
    lengths = histories(np.arange(200) // 10)
    assert [group.name for group in lengths[:2]] == ["0", "1 to 4"]
    for groups in (quarters, lengths):
        rows = measure_groups(split, auc, users, groups)
        assert sum(row["examples"] for row in rows) == 200
        assert {(row["model"], row["baseline"]) for row in rows} == {(1, 0.5)}


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_what_the_top_tenth_catches_is_what_sorting_finds(task):
    examples = make(task).examples
    test = examples.splits == "test"
    rows = [row for row in winner(task)["lift"] if row["top"] == 0.1]
    assert len(rows) == examples.task.num_outputs
    for row in rows:
        number = 1 if row["class"] is None else examples.task.classes.index(row["class"])
        scores, is_case = examples.scores[test, 0 if row["class"] is None else number], examples.labels[test] == number
        top = np.argsort(-scores)[:36]
        assert (row["examples"], row["least_score"]) == (36, scores[top[-1]])
        assert row["mean"]["model"] == pytest.approx(is_case[top].mean())
        assert row["caught"]["model"] == pytest.approx(is_case[top].sum() / is_case.sum())
        assert row["caught_interval"]["model"][0] < row["caught"]["model"] < row["caught_interval"]["model"][1]


def test_a_share_of_a_total_follows_the_weights_and_needs_a_total():
    def top_fifth(labels):
        scores = -np.arange(100.0)[:, None]
        split = Comparison(Task.named("regression"), labels, scores, -scores, np.repeat([4.0, 1], [10, 90]))
        return next(row for row in lift(split, np.arange(100)) if row["top"] == 0.2)

    spend = np.repeat([10.0, 0, 1], [10, 40, 50])
    assert top_fifth(spend)["caught"] == pytest.approx({"model": 26 * 10 / 450, "baseline": 26 / 450})
    net = top_fifth(spend - 5)
    assert net["mean"]["model"] == pytest.approx(5) and np.isnan(net["caught"]["model"])


def test_a_segment_in_which_the_model_is_blind_shows_it():
    run = make("regression")
    is_blind = run.examples.users % 2 == 0
    scores = np.where(is_blind[:, None], 0, run.examples.scores)
    column = pl.DataFrame({"region": np.where(is_blind, "north", "south")})
    rows = {row["name"]: row for row in run.assess(scores=scores, segments=column)["by_segment"]["region"]}
    assert (rows["north"]["outcome"], rows["south"]["outcome"]) == ("loss", "win")
    assert rows["south"]["model_interval"][1] < rows["north"]["model_interval"][0]


def test_every_example_is_in_one_segment_however_many_values_there_are():
    values = [str(number % 20) for number in range(95)] + [None] * 5
    ages, stores = segments(pl.Series("age", values)), segments(pl.Series("store_id", values))
    assert [ages[0].name, ages[-1].name] == ["0 to 3", "(missing)"]
    assert [stores[0].name, stores[-2].name] == ["0", "(8 more)"]
    for groups in (ages, stores, segments(pl.Series("^.*$", [None] * 3, pl.String))):
        assert set(np.sum([group.rows for group in groups], axis=0)) == {1}


def test_rare_positives_are_judged_by_precision_and_by_the_recall_of_alerts():
    run = make("binary", 6000)
    result = run.assess(weights=np.where(run.examples.labels == 1, 0.005, 1))
    assert result["metric"] == "pr_auc" and "recall" in result["verdict"] and "PR-AUC" in render_report(result)
    low, high = result["test"]["pr_auc_interval"]
    assert 0.005 < low < result["test"]["pr_auc"] < high < 0.5
