"""What `plan` makes of programs that are compiled for CPUs. `make plan` asks a TPU's compiler."""

import types

import jax
import numpy as np
import pytest

import jaxdomain as jd
from jaxdomain.hardware import costs
from jaxdomain.hardware.chips import TPUS
from jaxdomain.hardware.lowering import accelerator_stages
from jaxdomain.hardware.sizing import mfu_ceiling, plan_stage, plan_step
from jaxdomain.training import Arrays
from jaxdomain.workflows.inputs import Inputs
from jaxdomain.workflows.stage import Stage, Weights
from tests.synthetic import write_run

CONFIG, V5E = jd.TrainConfig(per_device_batch_size=4, gradient_accumulation_steps=3), TPUS["v5e"]


def planned(compile):
    traced = types.SimpleNamespace(lower=lambda: types.SimpleNamespace(compile=compile))
    return plan_step(traced, CONFIG, 1, jax.devices(), V5E)


def refusing(message):
    def compile():
        raise jax.errors.JaxRuntimeError(message)

    return compile


def test_only_a_lack_of_memory_is_taken_for_one():
    step = planned(refusing("RESOURCE_EXHAUSTED: memory required for HLO temporaries (69.11G) exceeds available HBM"))
    assert (step.fits, step.needed) == (False, 69.11)
    with pytest.raises(jax.errors.JaxRuntimeError, match="UNIMPLEMENTED"):
        planned(refusing("UNIMPLEMENTED: no such kernel"))


def test_a_donated_state_counts_once():
    state = jax.ShapeDtypeStruct((2**14, 2**14), "float32")  # 1 GiB
    traced = jax.jit(lambda x, y: (x + 1, y @ y), donate_argnums=0).trace(state, np.ones((2, 2)))
    assert plan_step(traced, CONFIG, 1, jax.devices()[:1], V5E).needed == pytest.approx(1, abs=0.01)


class SquareStage(Stage):
    """A step takes three products of [length, 128] and [128, 128] for each row."""

    name, config, module = "pretrain", CONFIG, types.SimpleNamespace(apply=None)

    def __init__(self, length, flops_per_row=1):
        self.rows, self.flops_per_row = Arrays(np.ones((1, length), np.int32)), flops_per_row

    def loss_fn(self, params, apply_fn, batch, key):
        return jax.numpy.sin(params["w"][batch.reshape(-1)] @ params["w"]).sum(), 1, {}

    def make_weights(self):
        return Weights({"w": np.ones((128, 128), np.float32)})

    def to_saved(self, params):
        raise NotImplementedError


@pytest.mark.slow
def test_the_largest_micro_batch_fits_and_the_next_does_not():
    stage, devices = SquareStage(4096), jax.devices()
    row = plan_stage(stage, devices, V5E, search=False).given.needed / 4
    for rows, expected in [(20, 12), (7, 6), (4.5, 4), (2.5, 2), (0.5, 1)]:
        plan = plan_stage(stage, devices, V5E._replace(memory=rows * row))
        assert plan.fits == (rows > 4) and plan.largest.config.per_device_batch_size == expected
        advice = {4: "No larger micro-batch", 1: "--pretrain.parallelism fsdp"}.get(expected)
        flags = (
            advice
            or f"--pretrain.per-device-batch-size {expected} --pretrain.gradient-accumulation-steps {12 // expected}"
        )
        assert flags in str(plan)


def test_the_ceiling_is_set_by_the_products_or_by_the_traffic():
    flops, traced = 2 * 2 * 4096 * 128 * 128, SquareStage(4096).trace(jax.devices())
    step = plan_step(traced, CONFIG, flops, jax.devices(), V5E._replace(ring=1e6))
    assert step.ceiling == pytest.approx(2 / 3) and "MFU at most 67% (an estimate)" in step.speed
    assert mfu_ceiling(traced, V5E.tflops * 1e12, 4 * V5E.ring * 1e9, 4, V5E) == pytest.approx(1 / 4)


@pytest.mark.slow
def test_sharded_weights_travel_and_rows_do_not(tmp_path, monkeypatch):
    """So twice as many rows send no more, though at this context the loss takes each in several blocks."""
    keys = dict(parallelism="fsdp", gradient_accumulation_steps=1)
    model = dict(layout="flat", attention="xla", context=8192, dropout=0)
    path = write_run(tmp_path, model=model, pretrain=keys, finetune=keys | {"mode": "frozen"})
    monkeypatch.setattr("jaxdomain.training.devices._SMALL", 0)
    (stage,) = accelerator_stages(Inputs.read(jd.RunConfig.read(path)))

    def sent(rows):
        traced = stage.trace(jax.devices(), stage.config.replace(per_device_batch_size=rows))
        return costs.traffic(traced.lower().compile().as_text(), 4)

    assert sent(1) == sent(2)
