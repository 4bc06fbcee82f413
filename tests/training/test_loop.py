import functools
import logging
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

from jaxdomain.errors import InputError
from jaxdomain.training import (
    Adaptation,
    Arrays,
    Evaluation,
    Job,
    activation_dtype,
    make_optimizer,
    map_rows,
    meters,
    trace_step,
)
from jaxdomain.training.reporting import Reporter
from jaxdomain.training.step import Totals, train_step
from tests.training import toy
from tests.training.toy import CONFIG, VALID, fit


@pytest.fixture
def compilations():
    events = []

    def listen(name, seconds, **_):
        if name.endswith("backend_compile_duration"):
            events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.slow
@pytest.mark.parametrize("parallelism", ["data", "fsdp", "pmap"])
def test_four_devices_agree_with_one_and_compile_once(parallelism, compilations):
    counts = {}
    run = fit(
        CONFIG.replace(parallelism=parallelism),
        evaluation=Evaluation(VALID),
        callback=lambda record: counts.update({record["step"]: len(compilations)}),
    )
    toy.assert_close(run.params, toy.reference().params)
    toy.assert_similar_records(run.history, toy.reference().history)
    shapes = {x.addressable_shards[0].data.shape for x in jax.tree.leaves(run.state) if x.shape == (4, 8)}
    assert shapes == {(4, 2) if parallelism == "fsdp" else (4, 8)}
    assert 0 < counts[1] == counts[2] and counts[4] == counts[8]  # step 4 has the first evaluation


@pytest.mark.slow
def test_train_step_in_a_plain_loop_gives_the_loops_losses():
    config = CONFIG.replace(logging_steps=1, max_steps=4)
    arrays = toy.make_arrays(32)
    run = fit(config, rows=Arrays(arrays), loss_fn=toy.dropout_loss, shuffle=False)

    state = TrainState.create(apply_fn=toy.apply, params=toy.make_params(), tx=make_optimizer(config, 4))
    step = jax.jit(functools.partial(train_step, loss_fn=toy.dropout_loss, num_microbatches=2))
    for rows, record in zip([slice(0, 16), slice(16, 32)] * 2, run.history, strict=True):
        state, metrics = step(state, {name: x[rows] for name, x in arrays.items()}, jax.random.key(config.seed))
        assert record["loss"] == pytest.approx(float(metrics["loss"]), rel=1e-5)


def test_a_state_of_another_optimizer_is_refused():
    state = TrainState.create(apply_fn=toy.apply, params=toy.make_params(), tx=make_optimizer(CONFIG, 4))
    with pytest.raises(InputError, match="Set `optimizer` as it was"):
        fit(CONFIG.replace(optimizer="muon"), params=state)


def test_records_weigh_steps_by_their_rows():
    each = {record["step"]: record for record in fit(CONFIG.replace(logging_steps=1)).history}
    records = {record["step"]: record for record in toy.reference().history}
    assert list(records) == [1, 2, 4, 6, 8]
    assert records[2]["loss"] == pytest.approx((each[1]["loss"] + each[2]["loss"]) / 2, rel=1e-4)
    assert records[4]["loss"] == pytest.approx((8 * each[3]["loss"] + 16 * each[4]["loss"]) / 24, rel=1e-4)
    assert each[3]["rows_per_second"] == pytest.approx(8 * each[3]["steps_per_second"])
    assert each[3]["events_per_second"] == pytest.approx(3 * each[3]["rows_per_second"])

    errors = np.asarray(toy.apply(toy.reference().params, VALID.arrays["x"])) - VALID.arrays["y"]
    assert records[8]["eval_loss"] == pytest.approx(np.mean(errors**2), rel=1e-4)
    assert records[8]["eval_error/absolute"] == pytest.approx(np.abs(errors).mean(), rel=1e-4)


def test_nothing_is_fetched_between_records(monkeypatch):
    fetches, device_get = [], jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda results: fetches.append(len(results)) or device_get(results))
    fit(CONFIG.replace(logging_steps=5))
    assert fetches == [1, 4, 3]


@pytest.mark.parametrize(
    ("scores", "best", "last"), [([0.5, 0.7, np.nan, 0.6, 0.9], 1, 3), ([0.9, 0.1, 0.9, 1.0], 0, 2)]
)
def test_the_best_weights_are_kept_and_patience_stops_the_run(scores, best, last):
    seen = []

    def eval_fn(params):
        seen.append(jax.tree.map(np.array, params))
        return {"eval_auc": scores[len(seen) - 1]}

    config = CONFIG.replace(eval_steps=1, early_stopping_patience=2)
    run = fit(config, evaluation=Evaluation(fn=eval_fn, metric="eval_auc", keep_best=True, at_start=True))
    assert (run.best_step, run.state.step) == (best, last)
    toy.assert_equal(run.params, seen[best])


@pytest.mark.slow
def test_half_precision_tracks_full():
    def damped(*args):  # so that fp16's first scale does not overflow; Adam undoes the factor
        loss_sum, weight, aux = toy.loss(*args)
        return loss_sum / 64, weight, aux

    def fit_in(precision):
        apply_fn = functools.partial(toy.apply, dtype=activation_dtype(precision))
        return fit(CONFIG.replace(precision=precision, max_grad_norm=None), apply_fn=apply_fn, loss_fn=damped)

    full, *halves = map(fit_in, ["fp32", "bf16", "fp16"])
    for half in halves:
        toy.assert_close(half.params, full.params, 0.03)
        assert 0 < abs(half.history[-1]["loss"] / full.history[-1]["loss"] - 1) < 0.03
        assert {x.dtype for x in jax.tree.leaves(half.params)} == {np.dtype("float32")}


@pytest.mark.slow
def test_an_fp16_overflow_skips_the_step_and_the_run_goes_on():
    arrays = toy.make_arrays(16 * 8)
    arrays["y"] = np.asarray(toy.apply(toy.make_params(), arrays["x"])).copy()
    arrays["y"][20] = 1e4
    half = functools.partial(toy.apply, dtype=jnp.float16)
    config = CONFIG.replace(precision="fp16", learning_rate=1e-4)
    last = fit(config, apply_fn=half, rows=Arrays(arrays), shuffle=False).history[-1]
    assert (last["step"], last["skipped_steps"], last["loss_scale"]) == (8, 1, 2.0**14)


@pytest.mark.slow
def test_frozen_weights_are_an_argument_and_the_callers_arrays_survive():
    params = jax.device_put(toy.make_params())
    frozen, trained = {"hidden": params["hidden"]}, {"head": params["head"]}

    def apply_fn(frozen, params, x, key):
        assert isinstance(frozen["hidden"]["kernel"], jax.core.Tracer)
        assert jax.sharding.get_abstract_mesh().axis_names == ("data",)
        return toy.apply(frozen | params, x, key)

    run = fit(
        apply_fn=apply_fn,
        params=trained,
        adaptation=Adaptation(frozen),
        evaluation=Evaluation(VALID),
        devices=jax.devices()[:1],
    )
    assert list(run.params) == ["head"] and run.history[-1]["loss"] < run.history[0]["loss"]
    toy.assert_equal(params, toy.make_params())


def test_a_state_goes_on_where_it_was_with_the_apply_fn_that_is_given():
    half = fit(callback=toy.stop_at(4))
    whole = fit(params=half.state.replace(apply_fn=None))
    toy.assert_close(whole.params, toy.reference().params)
    toy.assert_equal(half.state.params, half.params)
    with pytest.raises(InputError, match=r"taken 8 steps.*Raise max_steps"):
        fit(params=whole.state)


@pytest.mark.slow
def test_only_true_stops_a_run_and_aux_cannot_replace_the_loss():
    def loss_fn(*args):
        loss_sum, weight, aux = toy.loss(*args)
        return loss_sum, weight, aux | {"loss": loss_sum}

    answers = iter([17, "done", np.True_])
    run = fit(loss_fn=loss_fn, evaluation=Evaluation(VALID), callback=lambda record: next(answers))
    toy.assert_similar_records(run.history, toy.reference().history[:3])


def test_the_opening_message_and_a_batch_that_shrinks(caplog, monkeypatch):
    monkeypatch.setitem(meters.PEAK_TFLOPS, "cpu", 2)
    with caplog.at_level(logging.INFO, "jaxdomain"):
        run = fit(
            CONFIG.replace(max_steps=None, num_epochs=2),
            rows=VALID,
            job=Job(facts={"block_size": 7}, flops_per_row=100),
        )
    assert "shrinks to 11 rows" in caplog.text and "events/s" in caplog.text
    assert "41 parameters, 11 rows, block size 7, effective batch 11" in caplog.text and "2 steps" in caplog.text
    assert run.history[-1]["mfu"] == pytest.approx(run.history[-1]["rows_per_second"] * 100 / (4 * 2e12))


def test_the_share_of_time_spent_waiting_for_data_is_logged(caplog, monkeypatch):
    """On a clock of the test's own, a batch takes three seconds to make and a step takes one."""
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    class SlowRows(Arrays):
        def take(self, indices):
            clock[0] += 3
            return super().take(indices)

    def take_a_step(self, step, result):
        jax.block_until_ready(result)
        clock[0] += 1

    monkeypatch.setattr(Reporter, "advance", take_a_step)
    with caplog.at_level(logging.INFO, "jaxdomain"):
        run = fit(rows=SlowRows(toy.make_arrays()))
    assert [record["data_wait_per_second"] for record in run.history] == [0.75] * 5
    assert "data wait 75%" in caplog.text


def test_a_loss_that_would_count_padding_is_refused_only_where_there_is_some():
    def unweighted(params, apply_fn, batch, key):
        errors = apply_fn(params, batch["x"]) - batch["y"]
        return jnp.sum(errors**2), len(errors), {}

    whole_batches = Arrays(toy.make_arrays(32))
    toy.assert_close(fit(rows=whole_batches, loss_fn=unweighted).params, fit(rows=whole_batches).params)
    for options in [{}, {"rows": whole_batches, "evaluation": Evaluation(VALID)}]:
        with pytest.raises(InputError, match="gives a batch of such rows the weight 16"):
            fit(loss_fn=unweighted, **options)


def test_microbatches_move_no_rows_between_devices():
    row = Arrays(toy.make_arrays())[0]
    text = trace_step(toy.apply, toy.make_params(), row, CONFIG, loss_fn=toy.loss, devices=jax.devices())
    text = text.lower().compile().as_text()
    assert "all-reduce" in text and "input_output_alias" in text
    assert not any(move in text for move in ("all-to-all", "all-gather", "collective-permute"))


def test_map_rows_keeps_order_drops_padding_and_compiles_once(compilations):
    def fn(params, batch):
        return {"double": batch["x"] * params}

    arrays = toy.make_arrays(21)
    for factor in (2, 3):
        toy.assert_equal(map_rows(fn, np.float32(factor), Arrays(arrays), 2), {"double": arrays["x"] * factor})
    assert len(compilations) == 1


def test_what_cannot_work_is_refused():
    with pytest.raises(InputError, match="no rows"):
        fit(rows=[])
    with pytest.raises(InputError, match="early_stopping_patience needs"):
        fit(CONFIG.replace(early_stopping_patience=1))
    with pytest.raises(InputError, match="output_dir is None"):
        fit(CONFIG.replace(report_to="tensorboard"))
    with pytest.raises(InputError, match="learning_rates would have no effect"):
        fit(tx=optax.sgd(0.1), adaptation=Adaptation(learning_rates={"head": 0.1}))
    with pytest.raises(InputError, match="no loss scale"):
        fit(CONFIG.replace(precision="fp16"), params=TrainState(0, toy.apply, toy.make_params(), optax.sgd(0.1), ()))
    with pytest.raises(InputError, match="batch_size is 0"):
        map_rows(toy.apply, None, VALID, 0)
    with pytest.raises(InputError, match=r"aux\['logits'\] cannot be logged: it has the shape \(3,\)"):
        meters.add({}, Totals(np.float32(1), np.float32(1), {"logits": np.ones(3)}))
