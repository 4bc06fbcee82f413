import numpy as np
import polars as pl
import pytest

import jaxdomain as jd
from jaxdomain.batch import BOS, SEP
from tests.synthetic import START, fit_tokenizer, make_events, make_labels


@pytest.fixture(scope="module", params=["event", "flat"])
def tokenizer(request):
    return fit_tokenizer(request.param)


def seen(item):
    return item["input_ids"][item["attention_mask"] == 1]


@pytest.mark.parametrize("share_rows", [False, True])
def test_an_example_sees_its_newest_whole_events_before_the_cutoff(tokenizer, share_rows):
    events, labels, length = make_events(15), make_labels(15), 8 if tokenizer.layout == "event" else 70
    dataset = jd.prepare_finetune_dataset(
        events, labels, tokenizer, max_length=length, share_rows=share_rows, summaries=False
    )
    num_cut = 0
    for index, (card, cutoff) in enumerate(labels.select("card", "cutoff").rows()):
        before = events.filter(pl.col("card") == card, pl.col("date") < cutoff).to_dicts()
        window = seen(dataset[index])
        if not before:
            assert window[:, 0].tolist() == [BOS]
            continue
        (history,) = tokenizer.encode([before])
        np.testing.assert_array_equal(window, history[-len(window) :])
        if len(history) <= length:
            assert len(window) == len(history)
            continue
        num_cut += 1
        assert tokenizer.layout == "event" or history[-len(window) - 1, 0] in (BOS, SEP)
        assert tokenizer.layout == "flat" or len(window) >= (length // 2 if share_rows else length)
    assert 0 < num_cut == round(dataset.get_stats()["share_cut"] * len(dataset))


def test_an_event_longer_than_the_window_keeps_its_end():
    tokenizer, events = fit_tokenizer("flat"), make_events()
    dataset = jd.prepare_finetune_dataset(events, make_labels(), tokenizer, max_length=4, summaries=False)
    assert all(seen(item)[-1, 0] in (BOS, SEP) and len(seen(item)) in (1, 4) for item in dataset)


def test_shared_rows_hold_each_example_once_with_its_own_window(tokenizer):
    length = 32 if tokenizer.layout == "event" else 300
    dataset = jd.prepare_finetune_dataset(
        make_events(), make_labels(), tokenizer, max_length=length, share_rows=True, summaries=False
    )
    rows, found = dataset.rows(dataset.indices("train")), []
    assert len(rows) < len(rows.indices) / 2
    for number in range(len(rows)):
        row = rows[number]
        for slot in np.flatnonzero(row.weights):
            index, end = rows.indices[rows.windows.examples[number, slot]], row.readout[slot]
            window = row.tokens.input_ids[end - row.tokens.positions[end] : end + 1]
            np.testing.assert_array_equal(window, seen(dataset[index]))
            assert row.labels[slot] == dataset[index]["labels"]
            found.append(index)
    assert sorted(found) == dataset.indices("train").tolist()


def lists(count=30):
    event = {"date": START, "amount": 5.0, "shop": "fuel", "kind": "fuel", "size": 1.0}
    return [[event] * (user % 4) for user in range(count)]


def test_lists_and_arrays_give_items_and_stats(tokenizer):
    labels, features = np.linspace(-1, 4.5, 30), np.random.default_rng(0).normal(size=(30, 5))
    dataset = jd.prepare_finetune_dataset(lists(), labels, tokenizer, features=features, max_length=64)
    item, stats = dataset[7], dataset.get_stats()
    assert item["input_ids"].shape == (64, sum(tokenizer.field_slots))
    assert item["tabular_features"].shape == (5,)
    assert item["labels"] == pytest.approx(labels[7])
    assert (stats["n_samples"], stats["max_length"], stats["n_tabular_features"]) == (30, 64, 5)
    assert stats["label_distribution"] == pytest.approx({"mean": 1.75, "std": labels.std(), "min": -1, "max": 4.5})


def test_tables_of_unequal_length_are_refused(tokenizer):
    with pytest.raises(jd.InputError, match="29 labels for 30 lists"):
        jd.prepare_finetune_dataset(lists(), np.arange(29) % 2, tokenizer)
    with pytest.raises(jd.InputError, match="31 rows of features for 30 examples"):
        jd.prepare_finetune_dataset(lists(), np.arange(30) % 2, tokenizer, features=np.zeros((31, 2)))


@pytest.mark.parametrize(
    ("labels", "task"),
    [([0, 1], "binary"), ([0, 1, 0], "binary"), ([10, 30, 20, 30], "multiclass"), ([1.0, 5.0, 9.0], "regression")],
)
def test_a_handful_of_users_is_enough(tokenizer, labels, task):
    dataset = jd.prepare_finetune_dataset(lists(len(labels)), labels, tokenizer)
    assert dataset.target.task == task
    assert dataset.get_stats()["label_distribution"]["max"] == max(labels)
