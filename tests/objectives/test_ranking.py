"""The ranking's extras for a catalogue, against plain loops over one row of two histories."""

import types

import jax
import numpy as np
import pytest

from jaxdomain.batch import BOS, Events, Part
from jaxdomain.config.anchoring import Anchoring
from jaxdomain.config.presets import SELF_NORMALISING
from jaxdomain.objectives.ranking import already_had, ranking_losses

UNSEEN_ITEM = 11
ITEMS = [0, 12, 13, UNSEEN_ITEM, 14, 0, 14, 15, 0]
EVENTS = Events(
    input_ids=np.array([[[BOS, 5, 5, 5, 5, BOS, 5, 5, 0], ITEMS]]).mT,
    segment_ids=np.array([[1, 1, 1, 1, 1, 2, 2, 2, 0]]),
    positions=np.array([[0, 1, 2, 3, 4, 0, 1, 2, 0]]),
    values=None,
    places=np.array([[0, 1, 2, 3, 4, 5, 6, 7, 0]]),
    elapsed=None,
)


def test_a_position_has_had_only_the_earlier_items_of_its_own_history():
    anchoring = Anchoring(parts=(Part("@gap", 1, 10, 1), Part("item", 10, 20, 1)), item_part=1)
    items = np.array([UNSEEN_ITEM, 12, 13, 14, 15])
    others = np.stack([np.full(5, 5), items], axis=-1)[None]
    (is_had,) = jax.jit(lambda events: already_had(anchoring, events, others))(EVENTS)
    assert [items[had].tolist() for had in np.asarray(is_had[:8])] == [[], [], [12], [12, 13], [12, 13], [], [], [14]]


def test_the_true_event_is_ranked_against_the_others_that_are_not_left_out():
    rng = np.random.default_rng(0)
    query, content, others = rng.normal(size=(9, 3)), rng.normal(size=(9, 3)), rng.normal(size=(4, 3))
    is_left_out = np.tile([True, False, False, False], (1, 9, 1))

    def losses(events):
        encoded = types.SimpleNamespace(events=events, content=content[None])
        return ranking_losses(encoded, query[None], others[None], events.is_event, is_left_out)

    (loss,), logged = jax.jit(losses)(EVENTS)
    totals = np.exp(query @ others[1:].T).sum(axis=1)
    events = [1, 2, 3, 4, 6, 7]
    summed = sum(np.log1p(totals[place] / np.exp(query[place] @ content[place])) for place in events)
    assert loss == pytest.approx(summed / 6 + SELF_NORMALISING * np.mean(np.log(totals[events] / 4) ** 2), rel=1e-5)
    assert logged["loss/@event"][0] == pytest.approx(summed, rel=1e-5)
