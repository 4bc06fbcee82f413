import grain
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdomain.errors import InputError
from jaxdomain.training import Arrays
from jaxdomain.training.batches import Batches, Split
from jaxdomain.training.chained import Chained


def numbered(length, in_memory):
    return Arrays(np.arange(1, length + 1)) if in_memory else grain.MapDataset.range(1, length + 1).map(np.int64)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(1, 30), st.integers(1, 12), st.integers(1, 4), st.integers(1, 5), st.booleans())
def test_an_epoch_has_each_row_once_and_batches_do_not_depend_on_hosts(length, size, hosts, per_device, in_memory):
    rows, split = numbered(length, in_memory), Split(size, hosts, per_device)
    assert split.per_device <= per_device and 0 <= split.padded_size - size < hosts * split.num_microbatches
    whole = Batches(rows, size, np.arange(size), seed=1)
    shares = [Batches(rows, size, slots, seed=1) for slots in np.split(np.arange(split.padded_size), hosts)]
    second_epoch = range(whole.per_epoch, 2 * whole.per_epoch)
    for number in second_epoch:
        joined = np.concatenate([share[number] for share in shares])
        assert joined.tolist() == whole[number].tolist() + [0] * (split.padded_size - size)
    seen = np.concatenate([whole[number] for number in second_epoch])
    assert sorted(seen[:length]) == list(range(1, length + 1)) and not seen[length:].any()


@pytest.mark.parametrize("in_memory", [True, False])
def test_order_follows_seed_and_epoch(in_memory):
    def epochs(seed, count):
        batches = Batches(numbered(20, in_memory), 20, np.arange(20), seed)
        return [tuple(batches[epoch].tolist()) for epoch in range(count)]

    assert epochs(None, 1) == [tuple(range(1, 21))]
    assert len({*epochs(1, 3), *epochs(2, 3), *epochs(None, 1)}) == 7


def test_the_order_of_a_dataset_is_the_one_that_stored_runs_follow():
    assert Batches(numbered(10, in_memory=False), 10, np.arange(10), seed=1)[0].tolist() == [
        6,
        4,
        5,
        3,
        2,
        1,
        9,
        8,
        10,
        7,
    ]


def test_arrays_of_unequal_length_are_refused():
    with pytest.raises(InputError, match=r"\(3,\), \(4,\)"):
        Arrays((np.zeros(3), np.zeros(4)))


def test_chained_partitions_are_shuffled_anew_each_epoch_and_loaded_once_in_it():
    sizes, loaded = [20, 0, 30, 10, 25, 15, 20], []

    def load(number):
        loaded.append(number)
        return Arrays(100 * number + 1 + np.arange(sizes[number]))

    batches = Batches(Chained(load(0), sizes, load), 7, np.arange(7), seed=0)
    epochs = [np.concatenate([batches[start + number] for number in range(18)]) for start in (0, 18)]
    assert sorted(loaded[:6]) == [0, 2, 3, 4, 5, 6] and (epochs[0] != epochs[1]).mean() > 0.8
    expected = [100 * number + 1 + row for number, size in enumerate(sizes) for row in range(size)]
    assert all(sorted(epoch[epoch > 0]) == expected for epoch in epochs)
    assert (np.diff(epochs[0] // 100) != 0).mean() > 0.25  # two partitions are mixed
    other_host = Batches(Chained(load(0), sizes, load), 7, np.arange(4, 7), seed=0)
    np.testing.assert_array_equal(other_host[20], epochs[1][18:21])
