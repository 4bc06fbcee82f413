"""What `plan` makes of the compiler's answer. `make plan` asks the real one."""

import types

import jax
import pytest

import jaxdomain as jd
from jaxdomain.workflows.plan import _compile

CONFIG = jd.TrainConfig(per_device_batch_size=6, gradient_accumulation_steps=2)


def refusing(message):
    def compile():
        raise jax.errors.JaxRuntimeError(message)

    return types.SimpleNamespace(compile=compile)


def test_a_step_that_is_too_large_gets_flags_that_keep_its_batch():
    message = "RESOURCE_EXHAUSTED: memory required for HLO temporaries (69.11G) exceeds available HBM (15.75G)"
    stage = _compile("pretrain", CONFIG, refusing(message), 16)
    assert (stage.fits, stage.needed) == (False, 69.11)
    assert "--pretrain.per-device-batch-size 3 --pretrain.gradient-accumulation-steps 4" in str(stage)


def test_another_failure_is_not_taken_for_a_lack_of_memory():
    with pytest.raises(jax.errors.JaxRuntimeError, match="UNIMPLEMENTED"):
        _compile("pretrain", CONFIG, refusing("UNIMPLEMENTED: no such kernel"), 16)


def test_a_donated_state_counts_once():
    state = jax.ShapeDtypeStruct((2**28,), "float32")  # 1 GiB
    lowered = jax.jit(lambda x: x + 1, donate_argnums=0).lower(state)
    assert _compile("pretrain", CONFIG, lowered, 16).needed == pytest.approx(1, abs=0.01)
    assert not _compile("pretrain", CONFIG, lowered, 0.5).fits
