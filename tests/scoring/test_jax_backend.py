import jax
import numpy as np
import pytest

import jaxdomain as jd
from jaxdomain.scoring.jax_backend import JaxBackend, matmul_precision, rows_per_device


@pytest.mark.parametrize(
    ("platform", "chosen", "expected"),
    [("cpu", None, "highest"), ("gpu", None, "highest"), ("tpu", None, "high"), ("tpu", "bfloat16", "bfloat16")],
)
def test_products_keep_their_precision_unless_the_caller_chooses_another(platform, chosen, expected):
    with jax.default_matmul_precision(chosen):
        assert matmul_precision(platform, np.float32) == expected


def test_weights_are_sent_to_all_devices_once():
    model = jd.JointFusionModel(jd.DomainTransformerConfig.from_preset("tiny", vocab_size=9))
    backend = JaxBackend(model, {"head": {"w": np.ones(3)}})
    first, second = (backend.placed["head"]["w"] for _ in range(2))
    assert first is second and first.devices() == set(jax.devices())


@pytest.mark.parametrize(("visit_size", "expected"), [(1, 32), (8, 4), (64, 1)])
def test_a_chip_takes_fewer_rows_where_visits_fill_them_with_more_events(visit_size, expected):
    assert rows_per_device("tpu", positions=2048, entries=2048 * visit_size) == expected
