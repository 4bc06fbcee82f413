"""The one training loop. Pre-training, fine-tuning and a researcher's own model differ only in loss and rows."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import optax
from flax.training.train_state import TrainState
from jaxtyping import PyTree

from jaxdomain.batch import LossFn
from jaxdomain.config.training import TrainConfig
from jaxdomain.errors import InputError
from jaxdomain.training import digests, hosts, resume
from jaxdomain.training.batches import Rows, Split
from jaxdomain.training.compiled import ShardedStep
from jaxdomain.training.devices import make_mesh, to_host
from jaxdomain.training.driver import Callback, Driver
from jaxdomain.training.learner import Learner
from jaxdomain.training.log import LogRecord
from jaxdomain.training.options import Adaptation, Evaluation, Job
from jaxdomain.training.progress import Digests
from jaxdomain.training.reporting import check_outputs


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


@hosts.together()
def train(
    apply_fn: Callable[..., Any],
    params: PyTree | TrainState,
    rows: Rows,
    config: TrainConfig,
    *,
    loss_fn: LossFn,
    tx: optax.GradientTransformation | None = None,
    adaptation: Adaptation = Adaptation(),
    evaluation: Evaluation = Evaluation(),
    job: Job = Job(),
    callback: Callback | None = None,
    shuffle: bool = True,
    devices: Sequence[Any] | None = None,
) -> Run:
    """Trains on all devices. With `config.output_dir` it logs and saves there, and the same call resumes.

    Args:
        apply_fn: Handed to `loss_fn`.
        params: The initial weights, which are copied and never changed or donated. Or a state to go on from: the
            config's steps include those that it has taken, and it keeps its optimizer unless a config made that.
        rows: A Grain `MapDataset`, `Arrays`, or anything else with a length and numbered rows. Batches are padded
            with rows of zeros, and a loss that gives them weight is refused.
        config: The length, the batch, the optimizer, and when to log, evaluate and save.
        loss_fn: As for `train_step`. `aux["events"]` and `aux["tokens"]` are logged as rates.
        tx: An Optax optimizer in place of the config's.
        adaptation: Frozen weights, learning rates for parts of the model, and a penalty.
        evaluation: Held-out rows, more metrics, and whether to keep the best step.
        job: The run's name, and what else its log and its checkpoints say of it.
        callback: Gets each record of the log, on every host. If it returns True, which it must do on all hosts or on
            none, the run saves and returns, and can be resumed.
        shuffle: False keeps the rows' order.
        devices: By default all.

    Raises:
        ChangedError: The checkpoint is of other weights, rows or settings, or of another loss or optimizer.
        InputError: Another run is using the output.
        RunError: A save or another host failed, or the loss is no longer finite.
        Interrupted: SIGTERM or Ctrl-C came, and the run was saved.
    """
    check_outputs(config)
    if not len(rows):
        raise InputError(f"There are no rows for the stage {job.name!r} to train on.")
    if config.early_stopping_patience and not evaluation.is_active:
        raise InputError("early_stopping_patience needs held-out data to evaluate on. Give some, or leave it out.")
    learner = Learner(apply_fn, params, loss_fn, config, tx, adaptation)
    mesh = make_mesh(devices)

    choices = {"shuffle": shuffle, "metric": evaluation.metric, "keep_best": evaluation.keep_best}
    fresh = resume.fresh_progress(learner, len(rows), mesh.size, {**job.fingerprint, **choices})
    split = Split(fresh.batch_size, mesh.size, config.per_device_batch_size)
    fresh.digests = _digests(learner, rows, evaluation, job, split)

    with contextlib.ExitStack() as stack:
        checkpoint, progress = resume.begin(config, job.name, fresh, stack)
        step = ShardedStep(learner, mesh, progress.batch_size, progress.num_steps)
        driver = Driver(step, progress, evaluation, job, callback)
        driver.run(rows, checkpoint, shuffle)
    weights = to_host(driver.state.params) if driver.best_params is None else driver.best_params
    return Run(driver.state, progress.history, weights, progress.best_step)


def _digests(learner: Learner, rows: Rows, evaluation: Evaluation, job: Job, split: Split) -> Digests:
    if learner.config.output_dir is None:  # then no checkpoint is written, and only one that is named is read
        return {}
    if job.vouched:
        return digests.of_start(learner)
    return digests.of_inputs(learner, rows, evaluation, split.microbatch_size)
