import numpy as np
import pytest

from jaxdomain.errors import InputError
from jaxdomain.evaluation import paired_interval


def draw():
    rng = np.random.default_rng(0)
    scores = rng.integers(1, 10, (300, 1)) / 10
    return (rng.random(300) < scores[:, 0]).astype(int), scores


def test_repeating_a_users_examples_does_not_narrow_the_interval():
    labels, ours = draw()
    theirs, users = np.roll(ours, 1), np.arange(len(labels))
    once = paired_interval("binary", labels, ours, theirs, users)
    repeated = paired_interval("binary", *(np.repeat(array, 4, axis=0) for array in (labels, ours, theirs, users)))
    assert once["interval"][0] > 0
    assert repeated["interval"] == pytest.approx(once["interval"], abs=0.01)
    assert once == paired_interval("binary", labels, ours, theirs, users)


def test_the_standard_error_is_that_of_a_paired_mean():
    rng = np.random.default_rng(0)
    right = rng.random((2, 500)) < 0.7
    right[1, :400] = right[0, :400]
    ours, theirs = np.stack([right, ~right], -1).astype(float)
    result = paired_interval("multiclass", np.zeros(500), ours, theirs, np.arange(500))
    assert result["standard_error"] == pytest.approx(np.std(1.0 * right[0] - right[1]) / np.sqrt(500), rel=0.1)


def test_a_few_users_get_no_interval():
    labels, ours = draw()
    assert paired_interval("binary", labels, ours, 1 - ours, np.arange(len(labels)) % 3)["interval"] is None


def test_an_interval_takes_lists_and_any_ids():
    labels, ours = draw()
    users = np.arange(len(labels)) // 2
    lists = (labels == 1).tolist(), ours[:, 0].tolist(), (1 - ours[:, 0]).tolist(), [f"u{user:03}" for user in users]
    assert paired_interval("binary", *lists) == paired_interval("binary", labels, ours, 1 - ours, users)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": "auc"}, "no task 'auc'"),
        ({"labels": [1, 2]}, "label 2 is no class number"),
        ({"labels": [-1, 1]}, "label -1 is no class number"),
        ({"labels": [[0], [1]]}, "one of each"),
        ({"users": [7]}, "one of each"),
        ({"ours": [[0.8, 0.2], [0.1, 0.9]]}, "`ours`.*one column"),
        ({"theirs": [0.1, 0.2, 0.3, 0.4]}, "`theirs`.*2 rows"),
        ({"theirs": [0.1, np.nan]}, "`theirs` are not finite"),
        ({"task": "multiclass"}, "a column for each class"),
    ],
)
def test_an_interval_refuses_what_it_would_misread(changes, message):
    arguments = dict(task="binary", labels=[0, 1], ours=[0.2, 0.9], theirs=[0.5, 0.5], users=[7, 8])
    with pytest.raises(InputError, match=message):
        paired_interval(**arguments | changes)
