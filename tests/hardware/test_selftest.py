import re
import types

import numpy as np
import pytest

import jaxdomain as jd
from jaxdomain.config.presets import SHAPES
from jaxdomain.hardware import selftest
from jaxdomain.models import attention
from tests.synthetic import SHAPE


def test_a_kernel_that_sees_across_users_fails(monkeypatch):
    monkeypatch.setitem(attention._KERNELS, "blocks", lambda q, k, v, ids: attention.masked_attention(q, k, v, 0 * ids))
    assert str(selftest.check_attention(16, 8, np.dtype("bfloat16"))).startswith("FAILED: blocks attention")


@pytest.mark.parametrize(
    ("weight", "history", "passed"), [(2, [1, 2], True), (2.1, [1, 2], False), (np.nan, [1, 2], False), (2, [3], False)]
)
def test_a_resume_must_reach_the_same_weights_without_repeating_a_step(weight, history, passed):
    def run(weight, history):
        return types.SimpleNamespace(params={"w": np.full(3, weight, np.float32)}, history=history, state=())

    runs = iter([run(1, [1]), run(weight, history)])
    assert selftest.check_resume(lambda *_, **__: next(runs), jd.PretrainConfig(), run(2, [])).passed == passed


@pytest.mark.slow
def test_a_cpu_passes(monkeypatch):
    monkeypatch.setitem(SHAPES, "tiny", SHAPE | {"context": 16})
    monkeypatch.setattr(selftest, "matmul_peak", lambda dtype: 1e9)
    device, *checks, speed = selftest.selftest()
    assert device.startswith("4 x cpu") and [line[:3] for line in checks] == ["ok:"] * 4
    assert re.match(r"[\d,]+ events/s, .* MFU [\d.]+%", speed)
