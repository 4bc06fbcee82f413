"""The directions are checked against the gradients of the modules that make the predictions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdomain.models.anchored import AnchoredTransformer
from jaxdomain.objectives.directions import predicted_directions
from jaxdomain.objectives.forecast import ForecastObjective
from tests.objectives.test_objectives import pretraining
from tests.synthetic import make_events, stack


@pytest.fixture(scope="module")
def stage():
    return pretraining(make_events(100), visit=0, objectives={"next_event": 1, "forecast": 1})


@pytest.fixture(scope="module")
def params(stage):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda weight: weight + rng.normal(0, 0.05, weight.shape).astype(np.float32), stage.params)


@pytest.fixture(scope="module")
def read(stage, params):
    """An embedding, and the states and the hidden state that it was made of."""

    def parts(model, batch):
        anchors, encoded = batch.targets["forecast"].anchors, model.encode(batch.events)
        states = model.readout(encoded, anchors).vectors
        return model.read(encoded, anchors)[0, 0], states[:1, :1], encoded.hidden[0, anchors.newest[0, 0]]

    apply = jax.jit(lambda batch: AnchoredTransformer(stage.shape).apply(weights, batch, method=parts))
    weights = {"params": params["transformer"]}
    return jax.device_get(apply(stack(stage.rows.source, [0])))


def has_direction(directions, embedding, vector, gradient):
    """Whether one direction is this gradient where the embedding holds the vector, and zero elsewhere."""
    windows = np.lib.stride_tricks.sliding_window_view(embedding, vector.size)
    start = np.abs(windows - vector.ravel()).sum(axis=1).argmin()
    wanted = np.pad(np.ravel(gradient), (start, len(embedding) - start - vector.size))
    assert np.abs(wanted).max() > 0.01
    return np.abs(directions - wanted[:, None]).max(axis=0).min() < 1e-5


@pytest.mark.parametrize("view", [0, 1])
def test_each_kind_of_forecast_has_its_direction_in_both_views(stage, params, read, view):
    embedding, states, _ = read
    objective = ForecastObjective(stage.shape.anchoring)

    def forecasts(states):
        predicted = objective.apply({"params": params["objectives_forecast"]}, states, method="predict")
        predicted = jax.tree.map(lambda x: x[0, 0, view, -1], predicted)
        any_event = 1 - jax.nn.softmax(predicted.count_logits)[0]
        over_half = jax.nn.softmax(predicted.ratio_logits)[3:].sum()
        log_odds = jax.scipy.special.logit(jnp.stack([any_event, over_half]))
        commonest = jax.nn.log_softmax(predicted.share_logits[-1]).max()
        return [*log_odds, commonest, predicted.means[-1], predicted.presence_logits[-1]]

    directions = predicted_directions(stage.shape.anchoring, params, embedding)
    for gradient in jax.jit(jax.jacrev(forecasts))(states):
        assert has_direction(directions, embedding, states, gradient)


def test_without_forecasts_only_the_next_event_has_directions(stage, params, read):
    embedding, _, hidden = read
    anchoring, transformer = stage.shape.anchoring, {"params": params["transformer"]}

    def likeliest_gap(hidden):
        hidden = hidden[None, None]
        expected = AnchoredTransformer(stage.shape).apply(transformer, hidden, 0 * hidden, method="expect")
        return expected.log_probabilities[0, 0, : anchoring.small_sizes[0]].max()

    directions = predicted_directions(anchoring, {"transformer": params["transformer"]}, embedding)
    assert has_direction(directions, embedding, hidden, jax.jit(jax.grad(likeliest_gap))(hidden))
    assert directions.any(axis=1).sum() == len(hidden)
    assert directions.shape[1] < sum(anchoring.small_sizes)  # rare values have none
