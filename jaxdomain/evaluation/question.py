"""What a model was asked, and how often that happens, each in a sentence."""

import re

import numpy as np

from jaxdomain.config.durations import microseconds
from jaxdomain.config.labels import LabelRule, LabelsConfig
from jaxdomain.evaluation.wording import amount, percent
from jaxdomain.features.plan import duration
from jaxdomain.ingest.names import counted
from jaxdomain.labels.conditions import in_words
from jaxdomain.tasks import Task

_NOUNS = {
    *("account", "card", "client", "company", "customer", "device", "driver", "employee", "household", "machine"),
    *("member", "merchant", "patient", "player", "shopper", "store", "student", "subscriber", "vehicle", "visitor"),
}
"""What a user may be called, if the user column's name has one of these words."""
_CLASSES_NAMED = 3


def in_a_sentence(config: LabelsConfig, task: Task, user_column: str) -> str:
    """The config's `description`, or else a question made from its rule or from the name of its label column.

    >>> rule = LabelRule(target="no_event", every="28d", active_within="8w")
    >>> in_a_sentence(LabelsConfig(rule=rule, horizon="28d"), Task.named("binary").replace(classes=(0, 1)), "CARD NO")
    'Will a card that was active in the last 56 days have no event in the next 28 days?'
    """
    if config.description:
        return config.description
    user = _one_user(user_column)
    horizon = microseconds(config.horizon)
    if config.rule is not None:
        return _of_rule(config.rule, user, duration(horizon), is_reversed=task.positive == 0)
    subject = "an event" if config.column else user
    when = f", over the next {duration(horizon)}" if horizon else ""
    if task.positive is None:
        return f"What is the “{config.label_column}” of {subject}{when}?"
    return f"Is the “{config.label_column}” of {subject} {task.positive}{when}?"


def frequency(task: Task, labels: np.ndarray, weights: np.ndarray, split: str, num_users: int) -> str:
    """How the labels of one split are spread."""
    examples = f"{counted(len(labels), f'{split} example')} of {counted(num_users, 'user')}"
    if task.positive is not None:
        return f"The answer is yes for {percent(np.average(labels, weights=weights))} of the {examples}."
    if task.classes:
        shares = np.bincount(labels.astype(int), weights, len(task.classes)) / weights.sum()
        commonest = np.argsort(-shares, kind="stable")[:_CLASSES_NAMED]
        named = ", ".join(f"“{task.classes[number]}” ({percent(shares[number])})" for number in commonest)
        return f"Among the {examples}, the commonest of the {len(task.classes):,} answers are {named}."
    mean = np.average(labels, weights=weights)
    median = np.quantile(labels, 0.5, weights=weights, method="inverted_cdf")
    zeros = np.average(labels == 0, weights=weights)
    of_zeros = f"; for {percent(zeros)} the answer is 0" if zeros else ""
    return f"Among the {examples}, the mean is {amount(mean)} and the median {amount(median)}{of_zeros}."


def _of_rule(rule: LabelRule, user: str, horizon: str, is_reversed: bool) -> str:
    """`is_reversed` says that the score is the chance of the label 0."""
    if rule.active_within:
        user += f" that was active in the last {duration(microseconds(rule.active_within))}"
    table = f" in {rule.table}" if rule.table else ""
    if rule.target == "count":
        start = f"How many events{table} will {user} have"
    elif rule.target == "sum":
        start = f"What total of {rule.field}{table} will {user} have"
    else:
        asks_for_none = (rule.target == "no_event") != is_reversed
        start = f"Will {user} have {'no' if asks_for_none else 'an'} event{table}"
    conditions = f", counting only events where {in_words(rule.where)}" if rule.where else ""
    return f"{start} in the next {horizon}{conditions}?"


def _one_user(column: str) -> str:
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", column)]
    noun = next((word for word in reversed(words) if word in _NOUNS), "user")
    return f"an {noun}" if noun[0] in "ae" else f"a {noun}"
