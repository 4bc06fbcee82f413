import numpy as np
import polars as pl
import pytest

import jaxdomain as jd
from jaxdomain.batch import BOS
from jaxdomain.config.durations import DAY, HOUR
from jaxdomain.rows.anchors import Timeline
from jaxdomain.rows.windows import Windowing
from tests.synthetic import anchored, make_events

SCHEMA = jd.Schema(user="user", time="time", fields={"kind": "category"})


def visit_of(step, size, context, cutoff=None, visit="auto"):
    """Of users with 30 bursts, `step` apart, each of `size` events a second apart."""
    times = (np.arange(30)[:, None] * step + np.arange(size) * 10**6).ravel()
    events = pl.DataFrame(
        {"user": np.repeat(range(9), len(times)), "time": np.tile(times, 9).astype("M8[us]"), "kind": "a"}
    )
    labels = None
    if cutoff is not None:
        labels = pl.DataFrame({"user": range(9), "cutoff": np.full(9, cutoff, "M8[us]"), "label": 0, "split": "train"})
    tokenizer = jd.DomainTokenizer.fit(events, SCHEMA)
    anchoring = anchored(events, context, visit, labels, tokenizer)[1].anchoring
    return anchoring.visit, anchoring.visit_size


def test_the_rule_pools_long_histories_unless_the_task_asks_about_order():
    assert visit_of(DAY, 5, context=64) == (DAY, 5)
    assert visit_of(HOUR, 5, context=64) == (HOUR, 5)
    assert visit_of(DAY, 5, context=64, cutoff=20 * DAY) == (DAY, 5)
    assert visit_of(DAY, 5, context=64, cutoff=20 * DAY + 1) == (0, 1)  # inside a burst
    assert visit_of(DAY, 5, context=256) == (0, 1)  # they fit
    assert visit_of(DAY, 1, context=16) == (0, 1)  # nothing to pool
    assert visit_of(DAY, 5, context=256, visit="always") == (DAY, 5)


@pytest.mark.parametrize("visit", [0, DAY, 7 * DAY, 60 * DAY])
@pytest.mark.parametrize("length", [2, 5])
def test_pieces_and_windows_fit_their_rows_and_lose_no_newest_event(visit, length):
    corpus, shape = anchored(make_events(longest=90), length, visit)
    histories, timeline = corpus.histories, Timeline(corpus.histories, shape.anchoring, length)
    starts, stops = timeline.tiles(histories.starts[:-1], histories.starts[1:])
    assert starts.tolist() == [0, *stops[:-1]] and stops[-1] == len(histories.tokens)

    users = np.repeat(np.arange(histories.num_users), np.diff(histories.offsets))
    windows = (
        Windowing(max_length=length, stride=length // 2)
        .rows(histories, shape.anchoring, users, histories.times + 1)
        .windows
    )
    assert (windows.stops == histories.stop_after(users, histories.count_before(users, histories.times + 1))).all()
    for first, last in ((starts, stops), windows[:2]):
        assert (first < last).all() and (last - first).max() <= timeline.capacity
        assert timeline.positions_in(first, last).max() <= length


@pytest.mark.parametrize(
    ("keys", "anchoring"),
    [
        ({}, jd.Anchoring(visit="auto")),
        ({"layout": "event"}, jd.Anchoring(visit=0)),
        ({"layout": "visit"}, jd.Anchoring(visit="always")),
        ({"visit": "2h"}, jd.Anchoring(visit=2 * HOUR)),
        ({"layout": "flat"}, None),
        ({"readout": "last"}, None),
    ],
)
def test_the_config_says_which_model(keys, anchoring):
    assert jd.RunConfig.model_fields["model"].default.replace(**keys).to_transformer(9).anchoring == anchoring


@pytest.mark.parametrize("visit", [0, DAY])
def test_a_shard_without_events_gives_rows_of_bos(visit):
    corpus, shape = anchored(visit=visit)
    shard = next(corpus.log.shards())
    histories = corpus.tokenizer.encode_shard(shard.filter(np.zeros(len(shard.times), bool)))
    events, _ = Windowing(max_length=8).rows(histories, shape.anchoring, np.array([-1, 3]), np.array([5, 5]))[0]
    assert events.input_ids.sum() == BOS and not events.values.any()
