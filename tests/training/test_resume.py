import json
import logging
import os
import resource
import shutil
import signal

import filelock
import grain
import jax
import numpy as np
import optax
import pytest

from jaxdomain import storage
from jaxdomain.errors import ChangedError, InputError, Interrupted, RunError
from jaxdomain.training import Adaptation, Arrays, Evaluation, Job, checkpoints, read_checkpoint, read_log, set_aside
from tests.training import toy
from tests.training.toy import VALID


def fit(folder, options=None, **changes):
    """Saves at steps 1, 3, 6 and 8, so two of the checkpoints fall between records."""
    job = Job(fingerprint={"data": "a"}, attachments={"model/config.json": b"{}"})
    usual = {"loss_fn": toy.dropout_loss, "evaluation": Evaluation(VALID, keep_best=True), "job": job}
    return toy.fit(toy.CONFIG.replace(output_dir=folder, **changes), **usual | (options or {}))


def names(folder):
    return sorted(path.name for path in (folder / "checkpoints/train").iterdir())


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, fit(folder)


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run [1]")


def assert_same(run, folder, finished):
    expected = finished[1]
    toy.assert_equal(jax.tree.leaves((run.state, run.params)), jax.tree.leaves((expected.state, expected.params)))
    assert toy.without_speeds(run.history) == toy.without_speeds(expected.history)
    assert (read_log(folder), run.best_step) == (run.history, expected.best_step)


def test_a_finished_run_is_returned_without_training_even_if_logging_changed(folder, finished):
    assert names(folder) == ["3", "6", "8"]
    run = fit(folder, {"callback": pytest.fail}, logging_steps=1, save_steps=5, run_name="other")
    assert_same(run, folder, finished)


def test_a_killed_run_resumes_exactly_and_leaves_other_stages_alone(folder, finished):
    stage = folder / "checkpoints/train"
    shutil.rmtree(stage / "8")
    (stage / "6").rename(stage / ".jaxdomain-draft-6")
    log = folder / "log.jsonl"
    log.write_text('{"stage": "before", "step": 4}\n' + log.read_text()[:-20])
    run = fit(folder)
    assert read_log(folder)[0] == {"stage": "before", "step": 4}
    log.write_text(log.read_text().split("\n", 1)[1])
    assert_same(run, folder, finished)
    assert names(folder) == ["3", "6", "8"]


@pytest.mark.slow
def test_an_optimizer_with_a_random_key_resumes_exactly(tmp_path):
    options = {"tx": optax.noisy_sgd(0.01, key=0)}
    whole = fit(tmp_path, options)
    shutil.rmtree(tmp_path / "checkpoints/train/8")
    toy.assert_equal(fit(tmp_path, options).state.params, whole.state.params)


def test_damaged_checkpoints_are_set_aside_and_the_one_before_is_used(folder, finished, caplog):
    stage = folder / "checkpoints/train"
    for step, damage in [("8", lambda data: bytes([data[0] ^ 1]) + data[1:]), ("6", lambda data: data[:-1])]:
        file = max((stage / step / "arrays").rglob("d/*"), key=lambda path: path.stat().st_size)
        file.write_bytes(damage(file.read_bytes()))
    (stage / "9").mkdir()
    with caplog.at_level(logging.INFO, "jaxdomain"):
        assert_same(fit(folder), folder, finished)
    assert "set aside as 8.damaged-1" in caplog.text and "resuming from step 3" in caplog.text
    assert names(folder) == ["3", "6", "6.damaged-1", "8", "8.damaged-1", "9.damaged-1"]


@pytest.mark.slow
def test_a_signal_saves_and_stops(tmp_path, finished):
    def send(record):
        if record["step"] == step:
            os.kill(os.getpid(), number)

    for step, number in [(4, signal.SIGTERM), (6, signal.SIGINT)]:
        before = signal.getsignal(number)
        with pytest.raises(Interrupted) as stopped:
            fit(tmp_path, {"callback": send})
        assert (stopped.value.code, names(tmp_path)[-1]) == (128 + number, str(step + 1))
        assert signal.getsignal(number) == before
    assert_same(fit(tmp_path), tmp_path, finished)


@pytest.mark.slow
def test_fewer_and_then_more_devices_see_the_same_batches(tmp_path):
    config = toy.CONFIG.replace(output_dir=tmp_path, parallelism="fsdp", save_steps=8)
    for count, last in [(4, 2), (1, 4), (3, 8)]:
        run = toy.fit(config, devices=jax.devices()[:count], callback=toy.stop_at(last))
    toy.assert_close(run.params, toy.reference().params)


def with_one_other_label(arrays):
    labels = arrays["y"].copy()
    labels[-2] += 1
    return Arrays(arrays | {"y": labels})


def halved_loss(*arguments):
    loss_sum, weight, aux = toy.dropout_loss(*arguments)
    return loss_sum / 2, weight, aux


def apply_with_a_fixed_layer(params, x, key):
    return toy.apply(params | {"hidden": jax.lax.stop_gradient(params["hidden"])}, x, key)


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"job": Job(fingerprint={"data": "b"})}, {}, r"data \(was a, now b\)"),
        ({"params": toy.make_params(4)}, {}, r"hidden/kernel \(was float32\[4, 8\], now float32\[4, 4\]\)"),
        ({"rows": VALID}, {}, r"rows \(was 40, now 11\)"),
        ({"params": jax.tree.map(np.negative, toy.make_params())}, {}, "changed: the initial weights"),
        ({"rows": with_one_other_label(toy.make_arrays())}, {}, "changed: the rows"),
        ({"evaluation": Evaluation(with_one_other_label(VALID.arrays), keep_best=True)}, {}, "changed: the held-out"),
        ({"evaluation": Evaluation(VALID, maximize=True, keep_best=True)}, {}, "changed: how the best step is chosen"),
        ({"loss_fn": halved_loss}, {}, "changed: the model or the loss"),
        ({"apply_fn": apply_with_a_fixed_layer}, {}, "changed: the model or the loss"),
        ({"adaptation": Adaptation(penalty_fn=optax.tree.norm)}, {}, "changed: the penalty"),
        ({}, {"seed": 1}, "seed"),
        ({}, {"per_device_batch_size": 3}, "per_device_batch_size"),
        ({}, {"max_steps": 5}, "number of steps"),
        ({}, {"learning_rate": 0.01}, r"learning_rate.*resume_from_checkpoint"),
    ],
)
def test_a_change_is_refused_by_name_and_nothing_is_touched(folder, finished, options, changes, message):
    with pytest.raises(ChangedError, match=message) as refused:
        fit(folder, options, **changes)
    assert f"has changed: {refused.value.changes}. Undo" in str(refused.value) and "start anew" in str(refused.value)
    assert (names(folder), read_log(folder)) == (["3", "6", "8"], finished[1].history)


def test_other_inputs_go_on_from_a_checkpoint_that_is_named_and_then_resume_as_usual(folder, finished):
    named = {"resume_from_checkpoint": folder / "checkpoints/train/6"}
    halved = fit(folder, {"loss_fn": halved_loss}, **named)
    assert halved.history[:-1] == finished[1].history[:-1]
    assert halved.history[-1]["loss"] == pytest.approx(finished[1].history[-1]["loss"] / 2, rel=0.05)
    assert fit(folder, {"loss_fn": halved_loss}).history == halved.history


def test_a_caller_that_vouches_for_its_inputs_has_only_its_state_checked(tmp_path):
    vouching = {"job": Job(vouched=True)}
    first = fit(tmp_path, vouching, max_steps=1)
    assert fit(tmp_path, vouching | {"loss_fn": None}, max_steps=1).history == first.history
    with pytest.raises(ChangedError, match="changed: the initial weights"):
        fit(tmp_path, vouching | {"params": first.state})


def test_rows_without_an_end_are_refused_where_checkpoints_are_kept(tmp_path):
    with pytest.raises(InputError, match=r"Leave out \.repeat\(\)"):
        fit(tmp_path, {"rows": grain.MapDataset.source(VALID).repeat()})


@pytest.mark.slow
def test_more_steps_go_on_with_a_warning(folder, finished, caplog):
    run = fit(folder, max_steps=9)
    assert "recomputed schedule" in caplog.text
    assert run.history[:-1] == finished[1].history and run.history[-1]["step"] == 9


def test_a_named_checkpoint_is_used_once_and_what_came_after_it_is_kept(folder, finished):
    named = {"resume_from_checkpoint": folder / "checkpoints/train/3", "save_total_limit": 1}
    fit(folder, {"callback": toy.stop_at(6)}, **named)
    assert names(folder) == ["6", "6.old-1", "8.old-1"]
    assert (folder / "log.train.old-1.jsonl").read_text() == (finished[0] / "log.jsonl").read_text()
    assert_same(fit(folder, **named), folder, finished)


def test_the_best_checkpoint_outlives_the_limit_and_a_restart(tmp_path):
    scores = iter([3, 1, np.nan, 2])
    options = {"evaluation": Evaluation(fn=lambda _: {"eval_loss": next(scores)}, keep_best=True)}
    changes = {"eval_steps": 2, "save_steps": 2, "save_total_limit": 1}
    fit(tmp_path, options | {"callback": toy.stop_at(6)}, **changes)
    run = fit(tmp_path, options, **changes)
    assert (names(tmp_path), run.best_step, read_log(tmp_path)[-2]["eval_loss"]) == (["4", "8"], 4, None)
    toy.assert_equal(run.params, read_checkpoint(tmp_path / "checkpoints/train/4")[0])


def test_long_epochs_are_saved_at_their_end(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "EPOCH_SAVE_SECONDS", -1)
    fit(tmp_path, {"callback": toy.stop_at(4)}, save_steps=100)
    assert names(tmp_path) == ["1", "3", "4"]


def test_a_loss_that_is_not_finite_stops_the_run_before_it_is_saved(tmp_path):
    arrays = toy.make_arrays(16 * 8)
    arrays["y"][16 * 4] = np.inf
    with pytest.raises(RunError, match="no longer finite at step 5"):
        fit(tmp_path, {"rows": Arrays(arrays), "shuffle": False})
    assert names(tmp_path) == ["1", "3"]
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(read_checkpoint(tmp_path / "checkpoints/train/3")[0]))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_failed_save_fails_the_run_with_one_message_and_loses_nothing(tmp_path, caplog):
    """A limit on the size of files makes writes fail as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    options = {"params": toy.make_params(2**14), "evaluation": Evaluation()}
    fit(tmp_path, options | {"callback": toy.stop_at(2)}, save_total_limit=1)

    def fill_disk(record):
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))

    try:
        with pytest.raises(RunError, match=r"Could not save the checkpoint .*6"):
            fit(tmp_path, options | {"callback": fill_disk}, save_total_limit=1, save_steps=6)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert names(tmp_path)[-1] == "2" and "Traceback" not in caplog.text
    assert fit(tmp_path, options, save_total_limit=1, save_steps=8).state.step == 8
    assert names(tmp_path) == ["8"]


def test_a_newer_format_is_refused_and_not_taken_for_damage(folder):
    manifest = folder / "checkpoints/train/8" / storage.MANIFEST
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="format_version 99"):
        fit(folder)
    assert names(folder) == ["3", "6", "8"]


def test_a_checkpoint_is_read_from_its_path_alone(finished):
    params, attachments = read_checkpoint(finished[0] / "checkpoints/train/8")
    toy.assert_equal(params, finished[1].state.params)
    assert attachments == {"model/config.json": b"{}"}


def test_a_second_run_in_the_same_folder_is_refused(folder):
    with filelock.FileLock(folder / ".lock"), pytest.raises(InputError, match="Another run is using"):
        fit(folder)


def test_set_aside_deletes_nothing(folder, finished):
    set_aside(folder, "train")
    assert read_log(folder) == [] and not (folder / "checkpoints/train").exists()
    storage.verify(folder / "checkpoints/train.old-1/8", "checkpoint")
    assert (folder / "log.train.old-1.jsonl").read_text() == (finished[0] / "log.jsonl").read_text()
