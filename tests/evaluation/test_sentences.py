"""The sentences that a report opens with: the question, how often it happens, and whether a model has held."""

import dataclasses

import numpy as np
import pytest

from jaxdomain.config.labels import LabelsConfig
from jaxdomain.evaluation import RunDescription, assess_backtest, holding
from jaxdomain.evaluation.question import frequency, in_a_sentence
from jaxdomain.tasks import Task
from tests.evaluation.test_report import Page, make, winner

BINARY = Task.named("binary").replace(classes=(0, 1))
QUANTITY = Task.named("regression")


def by_rule(**keys):
    return {"horizon": "2w", "rule": {"every": "2w"} | keys}


@pytest.mark.parametrize(
    ("keys", "task", "sentence"),
    [
        (
            by_rule(target="any_event", where={"aisle": ["FUEL", "DELI"], "price": {"min": 20}}),
            BINARY,
            "Will an account have an event in the next 14 days, counting only events where aisle is FUEL or DELI and "
            "price is at least 20?",
        ),
        (by_rule(target="no_event"), BINARY.scoring("0"), "Will an account have an event in the next 14 days?"),
        (
            by_rule(target="sum", field="price", table="orders"),
            QUANTITY,
            "What total of price in orders will an account have in the next 14 days?",
        ),
        ({"column": "fraud"}, BINARY, "Is the “fraud” of an event 1?"),
        ({"label": "spend", "horizon": 7}, QUANTITY, "What is the “spend” of an account, over the next 7 days?"),
        ({"description": "Who will leave?"}, BINARY, "Who will leave?"),
    ],
)
def test_the_question_says_what_the_score_is_of(keys, task, sentence):
    assert in_a_sentence(LabelsConfig(**keys), task, "AccountId") == sentence


def test_how_often_it_happens_follows_the_weights():
    def said(task, labels):
        return frequency(task, np.array(labels, float), np.array([1.0, 1, 2, 4]), "test", num_users=3)

    assert said(BINARY, [1, 0, 1, 0]) == "The answer is yes for 37.5% of the 4 test examples of 3 users."
    assert said(QUANTITY, [0, 0, 4, 30]).endswith("the mean is 16.0 and the median 4.00; for 25.0% the answer is 0.")
    classes = Task.named("multiclass").replace(classes=("a", "b", "c"))
    assert said(classes, [0, 1, 1, 2]).endswith("are “c” (50.0%), “b” (37.5%), “a” (12.5%).")


def backtest(task, size=1500, has_record=True, **keys):
    examples = make(task, size, **keys).examples
    later = dataclasses.replace(examples, splits=np.where(examples.splits == "train", "train", "test"))
    later = dataclasses.replace(later, weights=1.0 * (later.splits == "test"))
    return assess_backtest(later, RunDescription(), holding.Tested.of(winner(task), None) if has_record else None)


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_a_model_that_has_lost_an_input_fell_although_it_beats_a_constant(task):
    held, fell = backtest(task), backtest(task, sees=["signal"])
    assert held["outcome"] == "held" and "init_from" not in held["verdict"]
    assert held["own_test"]["interval"][0] < 0 < held["own_test"]["interval"][1]
    assert fell["outcome"] == "fell" and "init_from" in fell["verdict"]
    assert np.prod(fell["test"]["interval"]) > 0
    assert fell["own_test"][fell["metric"]] == winner(task)["test"][fell["metric"]]
    assert "In its own test" in Page(fell).text


def test_a_model_has_not_held_for_want_of_evidence():
    assert backtest("binary", size=30)["outcome"] == "unknown"
    untested = backtest("binary", has_record=False)
    assert untested["outcome"] == "unknown" and "no record of a test" in Page(untested).text
