import jax
import numpy as np
import pytest

import jaxdomain as jd
from jaxdomain import training
from jaxdomain.batch import Features
from jaxdomain.scoring.jax_backend import JaxBackend, rows_per_device


@pytest.mark.parametrize(
    ("platform", "chosen", "expected"),
    [("cpu", None, "highest"), ("gpu", None, "highest"), ("tpu", None, "high"), ("tpu", "bfloat16", "bfloat16")],
)
def test_weights_are_sent_once_and_products_keep_their_precision(platform, chosen, expected, monkeypatch):
    def note(fn, params, *_, **__):
        return params["w"], jax.config.values["jax_default_matmul_precision"]

    monkeypatch.setattr(training, "map_rows", note)
    monkeypatch.setattr(JaxBackend, "_platform", platform)
    model = jd.JointFusionModel(jd.DomainTransformerConfig.from_preset("tiny", vocab_size=9))
    backend, rows = JaxBackend(model, {"head": {"w": np.ones(3)}}), np.ones((1, 1))
    with jax.default_matmul_precision(chosen):
        (first, precision), (second, _) = (backend.head(rows, Features(rows, rows)) for _ in range(2))
    assert first is second and first.devices() == set(jax.devices()) and precision == expected


@pytest.mark.parametrize(("visit_size", "expected"), [(1, 32), (8, 4), (64, 1)])
def test_a_chip_takes_fewer_rows_where_visits_fill_them_with_more_events(visit_size, expected):
    assert rows_per_device("tpu", positions=2048, entries=2048 * visit_size) == expected
