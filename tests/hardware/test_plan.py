"""What `plan` makes of programs compiled for CPUs, and for GPUs where the plugin of `make plan` is installed."""

import dataclasses
import importlib.util
import subprocess
import sys
import types

import jax
import numpy as np
import pytest

import jaxdomain as jd
from jaxdomain.errors import InputError
from jaxdomain.hardware import costs
from jaxdomain.hardware.chips import TPUS
from jaxdomain.hardware.lowering import accelerator_stages
from jaxdomain.hardware.plan import plans_for
from jaxdomain.hardware.sizing import Speed, plan_stage, plan_step
from jaxdomain.hardware.topology import Topology, describe
from jaxdomain.training import Arrays
from jaxdomain.training.datasets import RowDataset
from jaxdomain.workflows.inputs import RunTables
from jaxdomain.workflows.stage import Stage, Weights
from tests.synthetic import write_run

CONFIG, V5E = jd.TrainConfig(per_device_batch_size=4, gradient_accumulation_steps=3), TPUS["v5e"]


def cpus_as_v5e(count=4, **changes):
    return Topology(dataclasses.replace(V5E, **changes), jax.devices()[:count])


def planned(compile):
    traced = types.SimpleNamespace(lower=lambda: types.SimpleNamespace(compile=compile))
    return plan_step(traced, CONFIG, cpus_as_v5e())


def refusing(message):
    def compile(options):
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
    assert plan_step(traced, CONFIG, cpus_as_v5e(1)).needed == pytest.approx(1, abs=0.01)


class SquareStage(Stage):
    """A step takes three products of [length, 128] and [128, 128] for each row."""

    name, config, module = "pretrain", CONFIG, types.SimpleNamespace(apply=None)

    def __init__(self, length, flops_per_row=1):
        self.rows = RowDataset(Arrays(np.ones((1, length), np.int32)))
        self.flops_per_row = flops_per_row

    def loss_fn(self, params, apply_fn, batch, key):
        return jax.numpy.sin(params["w"][batch.reshape(-1)] @ params["w"]).sum(), 1, {}

    def make_weights(self):
        return Weights({"w": np.ones((128, 128), np.float32)})

    def to_saved(self, params):
        raise NotImplementedError


@pytest.mark.slow
def test_the_largest_micro_batch_fits_and_the_next_does_not():
    stage = SquareStage(4096)
    row = plan_stage(stage, cpus_as_v5e(), search=False).given.needed / 4
    for rows, expected in [(20, 12), (7, 6), (4.5, 4), (2.5, 2), (0.5, 1)]:
        plan = plan_stage(stage, cpus_as_v5e(memory=rows * row))
        assert plan.fits == (rows > 4) and plan.largest.config.per_device_batch_size == expected
        advice = {4: "No larger micro-batch", 1: "--pretrain.parallelism fsdp"}.get(expected)
        flags = (
            advice
            or f"--pretrain.per-device-batch-size {expected} --pretrain.gradient-accumulation-steps {12 // expected}"
        )
        assert flags in str(plan)


def test_the_chips_are_held_back_by_their_products_or_by_their_traffic():
    stage = SquareStage(4096, flops_per_row=2 * 2 * 4096 * 128 * 128)  # two of the three products count
    plan = plan_stage(stage, cpus_as_v5e(ring=1e6), search=False)
    speed = plan.speed(plan.given)
    assert speed.chips / speed.peak == pytest.approx(2 / 3)
    slowly_wired = plan_stage(stage, cpus_as_v5e(ring=1e-3), search=False).given
    assert slowly_wired.seconds == pytest.approx(slowly_wired.sent / 1e6)


@pytest.mark.parametrize(
    ("core", "workers", "words"),
    [
        (50, 1, "5% (an estimate), set by the host"),
        (50, 4, "20%"),
        (0.5, 1, "0.05%"),
        (900, 1, "80% (an estimate), set by the chips"),
    ],
)
def test_no_ceiling_leaves_the_host_out(core, workers, words):
    speed = Speed(peak=1000, chips=800, core=core, workers=workers)
    assert f"MFU at most {words}" in str(speed)
    assert speed.cores_needed == {0.5: 1600, 50: 16, 900: 1}[core]
    assert ("Choose a larger preset" in str(speed)) == (core == 0.5)


@pytest.mark.parametrize(
    ("name", "message"),
    [("h100", "like h100:8"), ("h100:2x4", "like h100:8"), ("v5e:8", "like v5e:2x4"), ("a100:12", "or a multiple")],
)
def test_a_topology_that_cannot_be_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        describe(name)


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("jax_cuda13_plugin") is None, reason="`make test-gpu` installs the plugin")
@pytest.mark.parametrize(
    ("topology", "usable", "mode", "joint"),
    [("h100:8", 59.3, "full", ["finetune", "finetune, evaluation"]), ("a100:16", 29.5, "frozen", [])],
    ids=["h100", "a100"],
)
def test_a_run_compiles_for_gpus(tmp_path, topology, usable, mode, joint):
    path = write_run(tmp_path, finetune={"mode": mode})
    command = [sys.executable, "-m", "jaxdomain", "plan", path, "--topology", topology, "--no-search"]
    process = subprocess.run(command, capture_output=True, text=True)
    fitting = [line.split(":")[0] for line in process.stdout.splitlines() if f"of {usable} GiB usable: it fits" in line]
    assert fitting == ["pretrain", "pretrain, evaluation", "embedding", "head", *joint, "scoring"], process.stderr
    assert "MFU at most" in process.stdout and process.stdout.endswith("The whole run fits.\n")


@pytest.mark.slow
def test_a_frozen_run_is_planned_with_the_batches_that_it_takes(tmp_path):
    inputs = RunTables.read(jd.RunConfig.read(write_run(tmp_path, finetune={"mode": "frozen"})))
    step, evaluation, embedding, head, scoring = plans_for(inputs, cpus_as_v5e(1), search=False)
    assert step.given.held < evaluation.needed < step.given.needed
    assert str(embedding).startswith("embedding: 256 rows in bfloat16 need")
    assert str(head).startswith("head: 4 examples need")
    assert str(scoring).startswith("scoring: 256 rows in float32 need") and scoring.fits
    assert not scoring.beside(scoring.usable, "beside a full chip").fits


@pytest.mark.slow
def test_sharded_weights_travel_and_rows_do_not(tmp_path, monkeypatch):
    """So twice as many rows send no more, though at this context the loss takes each in several blocks."""
    keys = dict(parallelism="fsdp", gradient_accumulation_steps=1)
    model = dict(layout="flat", attention="xla", context=8192, dropout=0)
    path = write_run(tmp_path, model=model, pretrain=keys, finetune=keys | {"mode": "frozen"})
    monkeypatch.setattr("jaxdomain.training.devices._SMALL", 0)
    stage = accelerator_stages(RunTables.read(jd.RunConfig.read(path))).pretraining

    def sent(rows):
        traced = stage.trace(jax.devices(), stage.config.replace(per_device_batch_size=rows))
        return costs.traffic(traced.lower().compile().as_text(), 4)

    assert sent(1) == sent(2)
