"""A run under way: it takes steps, and between them it logs, evaluates and saves."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from flax.training.train_state import TrainState
from jaxtyping import PyTree

from jaxdomain.errors import InputError, Interrupted
from jaxdomain.training import meters
from jaxdomain.training.batches import PADDING, Batches, Rows, Split, take
from jaxdomain.training.checkpoints import CheckpointWriter, checkpoint_folder, restore
from jaxdomain.training.compiled import ShardedStep, StepFn
from jaxdomain.training.devices import to_host, training_batches
from jaxdomain.training.feeding import Workers, read_ahead
from jaxdomain.training.log import LogRecord
from jaxdomain.training.optimizer import make_schedule
from jaxdomain.training.options import Evaluation, Job
from jaxdomain.training.progress import Progress
from jaxdomain.training.reporting import Reporter
from jaxdomain.training.signals import StopRequest

logger = logging.getLogger(__name__)

Callback = Callable[[LogRecord], Any]


class Driver:
    """Drives a step over the rows. A checkpoint holds all that changes here: `state`, `best_params` and `progress`."""

    state: TrainState
    best_params: PyTree = None

    def __init__(
        self, step: ShardedStep, progress: Progress, evaluation: Evaluation, job: Job, callback: Callback | None
    ) -> None:
        self.progress = progress
        self._step = step
        self._config = step.learner.config
        self._evaluation = evaluation
        self._job = job
        self._callback = callback
        self._meter = meters.Meter(progress, job.flops_per_row, list(step.mesh.devices))
        self._schedule = jax.jit(make_schedule(self._config, progress.num_steps))
        self._writer: CheckpointWriter | None = None

    @property
    def is_finished(self) -> bool:
        patience = self._config.early_stopping_patience or math.inf
        return self.progress.step >= self.progress.num_steps or self.progress.evals_since_best >= patience

    def run(self, rows: Rows, checkpoint: epath.Path | None, shuffle: bool) -> None:
        """Goes on from a checkpoint, or else from the learner's start, until the run is finished or is stopped."""
        name = self._job.name
        if self.is_finished:
            logger.info("%s: finished already, at step %d (%s).", name, self.progress.step, checkpoint)
            self._start_from(checkpoint)
            return
        if checkpoint is not None:
            logger.info("%s: resuming from step %d (%s).", name, self.progress.step, checkpoint)
        mesh = self._step.mesh
        workers = Workers.choose(self._config, mesh.local_devices, self._job.portable_rows)
        self._announce(workers)
        batches = training_batches(rows, self._config, mesh, self.progress.batch_size, shuffle)
        step_fn = self._step.compile(rows[0])
        if not self._job.vouched and self._pads():
            self._refuse_weight_on_padding(step_fn, batches)
        self._start_from(checkpoint)
        steps = range(self.progress.step, self.progress.num_steps)
        with contextlib.closing(read_ahead(batches, steps, workers)) as ahead:
            self._take_steps(step_fn, ahead)

    def _start_from(self, checkpoint: epath.Path | None) -> None:
        if checkpoint is None:
            self.state = self._step.first_state()
            return
        with_best = self._evaluation.keep_best and self.progress.best_step is not None
        self.state, self.best_params = restore(checkpoint, self._step.state_shapes, with_best)

    def _take_steps(self, step_fn: StepFn, batches: Iterable[PyTree]) -> None:
        config = self._config
        progress = self.progress
        stop = StopRequest(self._step.mesh)
        with contextlib.ExitStack() as stack:
            reporter = stack.enter_context(Reporter(config, self._job.name, progress.step, progress.num_steps))
            if config.output_dir is not None:
                stack.enter_context(stop.listening())
                folder = checkpoint_folder(config.output_dir, self._job.name)
                self._writer = CheckpointWriter(folder, config, self._job.attachments)
                stack.callback(self._writer.close)

            is_first = not progress.history  # a new run logs and saves after one step, so that a fault shows at once
            if is_first and self._evaluation.at_start and self._evaluation.is_active:
                reporter.write(self._record(self._evaluate()))

            self._meter.start()
            for batch in self._meter.timing(batches):
                self.state, result = step_fn(self.state, batch)
                progress.step += 1
                self._meter.push(result)
                reporter.advance(progress.step, result)
                if self._after_step(reporter, is_first, is_signalled=bool(stop.poll())):
                    break
                is_first = False

        if signal := stop.settle():
            logger.warning("%s: stopped and saved at step %d. Run again to resume.", self._job.name, progress.step)
            raise Interrupted(128 + signal)
        if self.is_finished and progress.step < progress.num_steps:
            logger.info(
                "%s: stopped early at step %d; the best was %s.", self._job.name, progress.step, progress.best_step
            )

    def _after_step(self, reporter: Reporter, is_first: bool, is_signalled: bool) -> bool:
        """Logs, evaluates and saves, if it is time to; only then does the host wait. Returns whether to stop."""
        step = self.progress.step
        is_last = step == self.progress.num_steps
        evaluates = self._evaluation.is_active and (is_last or step % self._config.eval_steps == 0)
        logs = evaluates or is_last or step % self._config.logging_steps == 0
        saves = self._writer is not None and (is_first or self._writer.is_due(self.progress))
        if not (is_first or logs or saves or is_signalled):
            return False

        self._meter.collect()
        record = {}
        if is_first or logs:
            metrics = self._meter.report() | self._learning_rate()
            if evaluates:
                metrics |= self._evaluate()
            record = self._record(metrics)
            reporter.write(record)
        if logs:  # the extra record of the first step takes nothing away from the next one
            self.progress.sums = {}

        score = self._evaluation.score(record) if evaluates else None
        stops = is_signalled or self.is_finished
        if saves or stops:
            self._save(score)  # before the callback, which may raise
        if record and self._callback and _is_true(self._callback(record)):
            self._save(score)
            return True
        self._meter.start()
        return stops

    def _save(self, score: float | None) -> None:
        if self._writer is not None:
            self._writer.save(self.state, self.best_params, self.progress, score)

    def _learning_rate(self) -> dict[str, float]:
        if self._step.learner.own_optimizer is not None:
            return {}
        updates = max(self.progress.step - 1 - self.progress.skipped_steps, 0)
        return {"learning_rate": float(self._schedule(updates))}

    def _evaluate(self) -> dict[str, float]:
        """Returns the metrics on held-out data, and notes whether this step is the best so far."""
        evaluation = self._evaluation
        sums: meters.Sums = {}
        if evaluation.rows is not None and len(evaluation.rows):
            for totals in self._step.evaluate(self.state, evaluation.rows):
                meters.add(sums, totals)
        metrics = meters.report(sums, "eval_")
        if evaluation.fn is not None:
            metrics |= {name: float(value) for name, value in evaluation.fn(self.state.params).items()}

        known = dict.fromkeys([*metrics, *(f"eval_{name}" for name in sums)])  # a ratio may have had no weight
        if evaluation.metric not in known:
            raise InputError(f"metric is {evaluation.metric!r}, but evaluation gives only: {', '.join(known)}.")
        is_best = self.progress.note_score(evaluation.score(metrics))
        if is_best and evaluation.keep_best:
            self.best_params = to_host(self.state.params)
        return metrics

    def _record(self, metrics: Mapping[str, float]) -> LogRecord:
        step = self.progress.step
        record: LogRecord = {"stage": self._job.name, "step": step, "epoch": step / self.progress.steps_per_epoch}
        record |= {name: x if math.isfinite(x) else None for name, x in metrics.items() if name not in record}
        self.progress.history.append(record)
        return record

    def _pads(self) -> bool:
        """Whether any batch, of training or of evaluation, has rows that only fill it."""
        split = self._step.split
        if split.pads(self.progress.num_rows):
            return True
        held_out = self._evaluation.num_rows
        return held_out > 0 and Split.for_inference(held_out, split.num_devices, split.max_per_device).pads(held_out)

    def _refuse_weight_on_padding(self, step_fn: StepFn, batches: Batches) -> None:
        """Tries the step on nothing but padding, with a state that is gone before the run's own is made."""
        padding = take(batches.rows, np.full(len(batches.slots), PADDING))
        _, result = step_fn(self._step.first_state(), padding)
        if weight := float(result.totals.weight):
            raise InputError(
                f"Batches are padded with rows of zeros, but loss_fn gives a batch of such rows the weight {weight:g}, "
                "so they would count as data. Give each row a `weight` of 1, multiply its loss by that, "
                "and return the sum of those weights as the weight."
            )

    def _announce(self, workers: Workers) -> None:
        split = self._step.split
        progress = self.progress
        name = self._job.name
        if split.batch_size == progress.num_rows < self._config.rows_per_device * split.num_devices:
            logger.info("%s: the batch shrinks to %d rows, which is all that there are.", name, split.batch_size)
        steps = "step" if progress.num_steps == 1 else "steps"
        parts = [
            f"{sum(x.size for x in jax.tree.leaves(self._step.state_shapes.params)):,} parameters",
            f"{progress.num_rows:,} rows",
            *(f"{fact.replace('_', ' ')} {value}" for fact, value in self._job.facts.items()),
            f"effective batch {split.batch_size} ({split.per_device} per device x {split.num_microbatches} "
            f"accumulated x {split.num_devices} {self._step.mesh.devices[0].device_kind})",
            f"{progress.num_steps:,} {steps} ({progress.num_steps / progress.steps_per_epoch:,.1f} epochs)",
        ]
        if workers.count:
            parts.append(f"{workers.count} {'processes' if workers.are_processes else 'threads'} making batches")
        logger.info("%s: %s. Compiling the step.", name, ", ".join(parts))


def _is_true(answer: Any) -> bool:
    """Only a boolean stops a run: a callback that ends in `file.write(...)` returns a number."""
    return isinstance(answer, bool | np.bool_ | jax.Array) and np.asarray(answer).dtype == bool and bool(answer)
