"""The one training loop. Pre-training, fine-tuning and a researcher's own model differ only in loss and rows."""

import contextlib
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import optax
from flax.training.train_state import TrainState
from jaxtyping import PyTree

from jaxdomain import storage
from jaxdomain.config.training import TrainConfig
from jaxdomain.errors import InputError, Interrupted, RunError
from jaxdomain.training import hosts, meters, resume
from jaxdomain.training.batches import Rows, Split
from jaxdomain.training.checkpoints import Checkpoints, Progress, restore
from jaxdomain.training.compiled import Result, Steps, new_state
from jaxdomain.training.devices import local_batches, make_mesh, to_host
from jaxdomain.training.evaluator import Evaluator
from jaxdomain.training.log import LogRecord
from jaxdomain.training.optimizer import ConfiguredOptimizer, make_optimizer, make_schedule
from jaxdomain.training.reporting import Reporter, check_outputs
from jaxdomain.training.signals import LAG, StopRequest
from jaxdomain.training.step import LossFn, PenaltyFn

logger = logging.getLogger(__name__)

EPOCH_SAVE_SECONDS = 30
"""An epoch's end is saved unless the last save is more recent than this."""
PROFILED_STEPS = range(3, 8)
"""Counted from where a run starts or resumes."""


@dataclasses.dataclass(frozen=True)
class Run:
    """What training leaves behind.

    Attributes:
        state: After the last step, on the devices.
        history: The records of log.jsonl for this stage, from step 1 on even after a resume.
        params: In NumPy: those of the best evaluation under `keep_best`, otherwise the last.
        best_step: Of the best evaluation, or None if there was none.
    """

    state: TrainState = dataclasses.field(repr=False)
    history: list[LogRecord] = dataclasses.field(repr=False)
    params: PyTree = dataclasses.field(repr=False)
    best_step: int | None


def train(
    apply_fn: Callable[..., Any],
    params: PyTree,
    rows: Rows,
    config: TrainConfig,
    *,
    loss_fn: LossFn,
    stage: str = "train",
    eval_rows: Rows | None = None,
    eval_fn: Callable[[PyTree], Mapping[str, float]] | None = None,
    metric: str = "eval_loss",
    maximize: bool | None = None,
    keep_best: bool = False,
    eval_at_start: bool = False,
    learning_rates: Mapping[str, float] | None = None,
    penalty_fn: PenaltyFn | None = None,
    tx: optax.GradientTransformation | None = None,
    state: TrainState | None = None,
    frozen: PyTree = None,
    fingerprint: Mapping[str, Any] | None = None,
    attachments: Mapping[str, bytes] | None = None,
    flops_per_row: float | None = None,
    facts: Mapping[str, Any] | None = None,
    callback: Callable[[LogRecord], bool | None] | None = None,
    shuffle: bool = True,
    devices: Sequence[Any] | None = None,
) -> Run:
    """Trains on all devices. With `config.output_dir` it logs and saves there, and resumes when called again.

    Args:
        apply_fn: Handed to `loss_fn`.
        params: The initial weights. They are copied, never changed or donated.
        rows: A Grain `MapDataset`, `Arrays`, or anything else with a length and numbered rows. Batches are padded
            with rows of zeros, to which `loss_fn` must give no weight.
        config: The stage's settings.
        loss_fn: As for `train_step`. `aux["events"]` and `aux["tokens"]` are logged as rates.
        stage: Names the checkpoints' folder and this run's records in log.jsonl.
        eval_rows: Rows on which `loss_fn` gives `eval_loss`, and `eval_NAME` for each entry of its `aux`.
        eval_fn: From the weights on the devices to more metrics, which are recorded under the names that it gives.
        metric: The record's key that decides the best step and early stopping.
        maximize: Whether greater is better; by default only for `eval_auc` and `eval_accuracy`.
        keep_best: Return the weights of the best evaluation.
        eval_at_start: Evaluate before the first step too, which may then be the best.
        learning_rates: Peak rates for top-level keys of `params`.
        penalty_fn: As for `train_step`.
        tx: An Optax optimizer in place of the config's.
        state: A state to go on from, in place of `params`. The config's steps include those that it has taken.
        frozen: Weights that are neither trained nor saved. `loss_fn` gets `functools.partial(apply_fn, frozen)`.
        fingerprint: Named JSON values that must be equal to resume, such as digests of the data and the tokenizer.
        attachments: Small files to keep in every checkpoint.
        flops_per_row: Of a forward and a backward pass, for FLOP/s and MFU.
        facts: More to say in the opening message.
        callback: Gets each record, on every host. If it returns True, the run saves and returns, and can be resumed.
        shuffle: False keeps the rows' order.
        devices: By default all.

    Raises:
        InputError: The checkpoint belongs to other data or settings, or another run is using the output.
        RunError: A save failed, or the loss is no longer finite.
        Interrupted: SIGTERM or Ctrl-C came, and the run was saved.
    """
    check_outputs(config)
    if not len(rows):
        raise InputError(f"There are no rows for the stage {stage!r} to train on.")
    mesh = make_mesh(devices)
    evaluator = Evaluator(eval_rows, eval_fn, metric, maximize, keep_best, eval_at_start)
    evaluator.check(config)
    if state is not None and tx is None and not isinstance(state.tx, ConfiguredOptimizer):
        tx = state.tx

    def state_maker(num_steps: int) -> Callable[[PyTree], TrainState]:
        optimizer = tx or make_optimizer(config, num_steps, learning_rates)
        if state is None:
            return functools.partial(new_state, apply_fn, optimizer, config)
        return lambda state: state.replace(tx=optimizer)

    source = params if state is None else state
    batch_size = min(len(rows), config.rows_per_device * mesh.size)
    own = {"rows": len(rows), "seed": config.seed, "shuffle": shuffle, "metric": metric, "keep_best": keep_best}
    shapes = resume.describe_state(jax.eval_shape(state_maker(1), source))
    progress = Progress(
        fingerprint=resume.flatten({**(fingerprint or {}), **own, **shapes}),
        settings=resume.flatten(config.model_dump(include=resume.SETTINGS) | {"learning_rates": learning_rates or {}}),
        batch_size=batch_size,
        rows_per_device=config.rows_per_device,
        num_steps=config.steps_for(len(rows), batch_size),
        step=0 if state is None else int(state.step),
        origin=config.resume_from_checkpoint and str(storage.as_path(config.resume_from_checkpoint)),
    )
    with contextlib.ExitStack() as stack:
        path, progress = resume.begin(config, stage, progress, stack)
        split = Split(progress.batch_size, mesh.size, config.per_device_batch_size)
        steps = Steps(loss_fn, penalty_fn, mesh, split, config.parallelism)
        make, best_params = state_maker(progress.num_steps), None
        if path is None:
            current = steps.create(make, source)
        else:
            with_best = keep_best and progress.best_step is not None
            current, best_params = restore(path, steps.abstract(jax.eval_shape(make, source)), with_best)

        loop = _Loop(config, stage, rows, steps, evaluator, current, steps.place(frozen), best_params, progress)
        if loop.finished:
            logger.info("%s: finished already, at step %d (%s).", stage, progress.step, path)
        else:
            loop.announce(path, facts or {})
            schedule = None if tx else make_schedule(config, progress.num_steps)
            loop.run(schedule, shuffle, attachments or {}, flops_per_row, callback)
    best_params = to_host(loop.state.params) if loop.best_params is None else loop.best_params
    return Run(loop.state, progress.history, best_params, progress.best_step)


@dataclasses.dataclass
class _Loop:
    config: TrainConfig
    stage: str
    rows: Rows
    steps: Steps
    evaluator: Evaluator
    state: TrainState
    frozen: PyTree
    best_params: PyTree
    progress: Progress

    @property
    def finished(self) -> bool:
        patience = self.config.early_stopping_patience or math.inf
        return self.progress.step >= self.progress.num_steps or self.progress.evals_since_best >= patience

    def announce(self, path: Any, facts: Mapping[str, Any]) -> None:
        split, progress = self.steps.split, self.progress
        if path is not None:
            logger.info("%s: resuming from step %d (%s).", self.stage, progress.step, path)
        if split.batch_size == len(self.rows) < self.config.rows_per_device * split.num_devices:
            logger.info("%s: the batch shrinks to %d rows, which is all that there are.", self.stage, len(self.rows))
        parts = [
            f"{sum(x.size for x in jax.tree.leaves(self.state.params)):,} parameters",
            f"{len(self.rows):,} rows",
            *(f"{name.replace('_', ' ')} {value}" for name, value in facts.items()),
            f"effective batch {split.batch_size} ({split.per_device} rows x {split.num_microbatches} micro-batches x "
            f"{split.num_devices} {self.steps.mesh.devices[0].device_kind} devices)",
            f"{progress.num_steps:,} steps ({progress.num_steps / self._steps_per_epoch:.3g} epochs)",
        ]
        logger.info("%s: %s.", self.stage, ", ".join(parts))

    def run(
        self,
        schedule: optax.Schedule | None,
        shuffle: bool,
        attachments: Mapping[str, bytes],
        flops_per_row: float | None,
        callback: Callable[[LogRecord], bool | None] | None,
    ) -> None:
        config, progress, mesh = self.config, self.progress, self.steps.mesh
        step_fn = self.steps.compile(self.state, self.frozen, self.rows[0], config.seed)
        batches = local_batches(self.rows, self.steps.split, mesh, config.seed if shuffle else None)
        stop, first = StopRequest(mesh), progress.step + 1
        with contextlib.ExitStack() as stack:
            reporter = stack.enter_context(Reporter(config, self.stage, progress.step, progress.num_steps))
            profiler = stack.enter_context(contextlib.ExitStack())
            checkpoints = None
            if config.output_dir is not None:
                stack.enter_context(stop.listening())
                folder = resume.checkpoint_folder(config.output_dir, self.stage)
                checkpoints = Checkpoints(folder, config.save_total_limit, attachments)
                stack.callback(checkpoints.close)
            fresh = not progress.history
            if fresh and self.evaluator.at_start and self.evaluator.active:
                self._record(self._evaluate(), reporter)

            pending: list[Result] = []
            speed, saved_at = meters.Speed(flops_per_row, list(mesh.devices)), time.monotonic()
            for batch in batches.read(progress.step, progress.num_steps, config.dataloader_num_workers):
                self.state, result = step_fn(self.state, batch)
                pending.append(result)
                step = progress.step = progress.step + 1
                if len(pending) > LAG:
                    pending[-1 - LAG][0].loss_sum.block_until_ready()
                reporter.advance(step)
                if config.profile:
                    self._profile(step - first + 1, profiler)

                last, opening = step == progress.num_steps, fresh and step == first
                evaluates = self.evaluator.active and (last or step % config.eval_steps == 0)
                closes = evaluates or last or step % config.logging_steps == 0
                signalled = stop.poll()
                saves = checkpoints is not None and (opening or step % config.save_steps == 0)
                if checkpoints is not None and step % self._steps_per_epoch == 0:
                    saves |= bool(hosts.greatest(time.monotonic() - saved_at > EPOCH_SAVE_SECONDS))
                if not (opening or closes or saves or signalled):
                    continue

                metrics = self._collect(pending, speed)
                record, stops = {}, bool(signalled)
                if opening or closes:
                    metrics = meters.report(progress.sums) | metrics | speed.report()
                    if schedule is not None:
                        metrics["learning_rate"] = float(schedule(max(step - 1 - progress.skipped_steps, 0)))
                    if closes:
                        progress.sums = {}
                    record = self._record(metrics | (self._evaluate() if evaluates else {}), reporter)
                    stops |= bool(callback and callback(record))
                stops |= self.finished
                if checkpoints is not None:
                    checkpoints.check()
                    if saves or stops:
                        score = self.evaluator.score(record) if evaluates else None
                        checkpoints.save(self.state, self.best_params, progress, score)
                        saved_at = time.monotonic()
                if stops:
                    break
                speed.start()
        if number := stop.settle():
            logger.warning("%s: stopped and saved at step %d. Run again to resume.", self.stage, progress.step)
            raise Interrupted(128 + number)
        if self.finished and progress.step < progress.num_steps:
            logger.info("%s: stopped early at step %d; the best was %s.", self.stage, progress.step, progress.best_step)

    @property
    def _steps_per_epoch(self) -> int:
        return math.ceil(len(self.rows) / self.progress.batch_size)

    def _collect(self, pending: list[Result], speed: meters.Speed) -> dict[str, float]:
        """Waits for the steps under way and adds up their totals. Returns the last one's own metrics."""
        progress, results = self.progress, jax.device_get(pending)
        speed.stop()
        pending.clear()
        for step, (totals, metrics) in enumerate(results, progress.step - len(results) + 1):
            # An overflow is routine while the loss scale can still fall, and its update was skipped.
            routine = metrics.get("loss_scale", 1) > 1
            if not math.isfinite(totals.loss_sum) or not (math.isfinite(metrics["grad_norm"]) or routine):
                raise RunError(
                    f"The {self.stage} loss or its gradient is no longer finite at step {step}. Nothing was saved from "
                    "that step on. Lower learning_rate, or look for extreme values in the data."
                )
            meters.add(progress.sums, totals)
            progress.skipped_steps += int(metrics["skipped"])
            done = (step - 1) % self._steps_per_epoch * progress.batch_size
            speed.count(min(progress.batch_size, len(self.rows) - done), totals)
        own = {name: float(value) for name, value in results[-1][1].items() if name != "skipped"}
        return own | ({"skipped_steps": progress.skipped_steps} if progress.skipped_steps else {})

    def _evaluate(self) -> dict[str, float]:
        metrics = self.evaluator.evaluate(self.steps, self.state, self.frozen)
        progress, score = self.progress, self.evaluator.score(metrics)
        if score is not None and (progress.best_score is None or score < progress.best_score):
            progress.best_step, progress.best_score, progress.evals_since_best = progress.step, score, 0
            if self.evaluator.keep_best:
                self.best_params = to_host(self.state.params)
        else:
            progress.evals_since_best += 1
        return metrics

    def _record(self, metrics: Mapping[str, float], reporter: Reporter) -> LogRecord:
        step = self.progress.step
        record = {"stage": self.stage, "step": step, "epoch": step / self._steps_per_epoch}
        record |= {name: x if math.isfinite(x) else None for name, x in metrics.items() if name not in record}
        self.progress.history.append(record)
        reporter.write(record)
        return record

    def _profile(self, steps_done: int, profiler: contextlib.ExitStack) -> None:
        if steps_done + 1 == PROFILED_STEPS.start and self.config.output_dir is not None:
            folder = storage.as_path(self.config.output_dir) / "profile" / self.stage
            profiler.enter_context(jax.profiler.trace(str(folder)))
        elif steps_done + 1 == PROFILED_STEPS.stop:
            jax.block_until_ready(self.state)
            profiler.close()
