"""What the read-out at an anchor depends on, with random weights."""

import datetime
import functools

import jax
import numpy as np
import polars as pl
import pytest

import jaxdomain as jd
from jaxdomain.batch import FIRST_VALUE, UNSEEN, Events, Part
from jaxdomain.config.durations import DAY
from jaxdomain.models.events import repeats
from jaxdomain.rows.windows import Windowing
from jaxdomain.saved import SavedConfig, SavedModel
from jaxdomain.scoring.jax_backend import JaxBackend
from tests.synthetic import START, anchored, make_events, random_weights, stack

EVENTS = make_events(num_users=12, longest=60)
USER = EVENTS["card"].mode()[0]


def day(number):
    return START + datetime.timedelta(number)


@pytest.fixture(scope="module", params=[0, 7 * DAY], ids=["events", "visits"])
def embed(request):
    corpus, shape = anchored(EVENTS, visit=request.param)
    windowing = Windowing(max_length=8, stride=4)
    batch = stack(windowing.rows(corpus.histories, shape.anchoring, np.zeros(1, int), np.zeros(1, int)))
    params = random_weights(functools.partial(jd.JointFusionModel(shape).init, method="embed"), *batch)
    saved = SavedModel(SavedConfig(transformer=shape, windowing=windowing), corpus.tokenizer, params)
    scorer = jd.Scorer(saved, JaxBackend(jd.JointFusionModel(shape), params))

    def embed(events, users, days):
        examples = pl.DataFrame({"card": users, "cutoff": list(map(day, days))})
        embeddings = scorer.embed(events, examples)["embedding"].to_numpy()
        assert embeddings.shape[1] == shape.embedding_size and np.isfinite(embeddings).all()
        return embeddings

    return embed


def test_an_anchor_sees_nothing_from_its_cutoff_on_nor_of_others(embed):
    """Daily cutoffs fall inside visits, before the first event, and beyond the context."""
    users, days = np.repeat(EVENTS["card"].unique().sort(), 95), np.tile(np.arange(95), 12)
    together = embed(EVENTS, users, days.tolist())[users == USER]
    for number in (20, 21, 22, 40, 61, 62, 94):
        earlier = EVENTS.filter(pl.col("card") == USER, pl.col("date") < day(number))
        np.testing.assert_allclose(embed(earlier, [USER], [number])[0], together[number], atol=2e-4)


def test_an_empty_history_tells_nothing_of_the_events_to_come(embed):
    unknown, early, _ = embed(EVENTS, ["nobody", USER, USER], [0, 0, 90])  # a job in which none sees any is refused
    later = EVENTS.with_columns(pl.col("date") + datetime.timedelta(9), pl.col("amount") * 3)
    np.testing.assert_allclose([early, embed(later, ["nobody", USER], [0, 90])[0]], [unknown] * 2, atol=1e-5)


def test_a_repeat_is_of_a_known_value_in_the_same_history():
    anchoring = jd.Anchoring(parts=[Part("@gap", 0, 10, 1), Part("kind", 10, 20, 1)], categories=[1], num_lags=2)
    tea, jam, unseen = 10 + FIRST_VALUE, 11 + FIRST_VALUE, 10 + UNSEEN
    ids = np.array([[[5, kind] for kind in (tea, tea, jam, tea, tea, unseen, unseen)]])
    histories = np.array([[1, 1, 1, 1, 2, 2, 2]])
    events = Events(ids, histories, positions=None, values=None, places=np.arange(7)[None], elapsed=None)
    one_ago, two_ago = repeats(anchoring, jax.device_put(events))[0].T.tolist()
    assert (one_ago, two_ago) == ([0, 1, 0, 0, 0, 0, 0], [0, 0, 0, 1, 0, 0, 0])


def test_an_anchor_knows_its_cutoff(embed):
    soon, late = embed(EVENTS, [USER] * 2, [91, 98])
    assert np.abs(soon - late).max() > 0.01


def test_an_anchor_knows_a_value_more_finely_than_its_bin(embed):
    own = EVENTS.filter(card=USER)
    logs = [own.with_columns(own["amount"].clone().scatter(len(own) - 1, amount)) for amount in (60.0, 70.0)]
    tokenizer = anchored(EVENTS)[0].tokenizer
    np.testing.assert_equal(*map(tokenizer.encode, logs))
    one, other = (embed(log, [USER], [91]) for log in logs)
    assert np.abs(one - other).max() > 0.01
