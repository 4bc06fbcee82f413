"""Which checkpoint a run goes on from, and whether it may."""

import contextlib
import dataclasses
import logging
from typing import Any

import jax
from etils import epath
from flax.training.train_state import TrainState

from jaxdomain import storage
from jaxdomain.config.training import TrainConfig
from jaxdomain.errors import ChangedError, InputError
from jaxdomain.provenance import Fingerprint, differences
from jaxdomain.training import checkpoints, hosts, log
from jaxdomain.training.checkpoints import checkpoint_folder
from jaxdomain.training.learner import Learner
from jaxdomain.training.progress import Progress

logger = logging.getLogger(__name__)

SETTINGS = {
    "learning_rate",
    "lr_scheduler_type",
    "warmup_steps",
    "warmup_ratio",
    "weight_decay",
    "max_grad_norm",
    "precision",
}
"""The keys that may change only when `resume_from_checkpoint` names the checkpoint."""
_LENGTH = {"num_epochs", "max_steps", "step_bounds"}
_MOST_LISTED = 6


def set_aside(output_dir: storage.PathLike, stage: str) -> None:
    """Moves a stage's checkpoints and log records aside, so that it starts anew. Nothing is deleted."""
    folder = checkpoint_folder(output_dir, stage)
    log.set_aside(output_dir, stage)
    if folder.exists():
        logger.warning("Moved the earlier checkpoints of %s to %s.", stage, storage.move_aside(folder))


def fresh_progress(learner: Learner, num_rows: int, num_devices: int, fingerprint: Fingerprint) -> Progress:
    """Returns the progress of a run that starts today."""
    config = learner.config
    batch_size = min(num_rows, config.rows_per_device * num_devices)
    learning_rates = dict(learner.adaptation.learning_rates or {})
    state = jax.eval_shape(learner.state_maker(config.warmup_steps + 1), learner.start)  # the same for any length
    return Progress(
        fingerprint={**fingerprint, "rows": num_rows, "seed": config.seed, **_shapes_of(state)},
        settings=config.model_dump(include=SETTINGS) | {"learning_rates": learning_rates},
        length=config.model_dump(mode="json", include=_LENGTH),
        num_rows=num_rows,
        batch_size=batch_size,
        rows_per_device=config.rows_per_device,
        num_steps=config.steps_for(num_rows, batch_size),
        step=learner.steps_taken,
        origin=str(storage.as_path(config.resume_from_checkpoint)) if config.resume_from_checkpoint else None,
    )


def begin(
    config: TrainConfig, stage: str, fresh: Progress, stack: contextlib.ExitStack
) -> tuple[epath.Path | None, Progress]:
    """Locks the output until `stack` closes, and returns the checkpoint to go on from, if any, and the progress."""

    def prepare() -> str | None:
        if config.output_dir is None:
            return _choose(config, stage, fresh)
        stack.enter_context(storage.lock(config.output_dir))
        chosen = _choose(config, stage, fresh)
        if chosen is None:
            log.set_aside(config.output_dir, stage)
        history = [] if chosen is None else checkpoints.read_progress(epath.Path(chosen), fresh).history
        log.rewind(config.output_dir, stage, history)
        return chosen

    if chosen := hosts.on_first_host(prepare):
        return epath.Path(chosen), _carry_over(epath.Path(chosen), fresh, config)
    if fresh.step >= fresh.num_steps:
        raise InputError(
            f"The state has taken {fresh.step} steps, and the config asks for {fresh.num_steps} in all. "
            "Raise max_steps or num_epochs to go on."
        )
    return None, fresh


def _choose(config: TrainConfig, stage: str, fresh: Progress) -> str | None:
    """The checkpoint to go on from, if any. Checkpoints that a named one supersedes are set aside."""
    folder = None if config.output_dir is None else checkpoint_folder(config.output_dir, stage)
    newest = None if folder is None else checkpoints.newest_whole(folder)
    saved = None if newest is None else checkpoints.read_progress(newest, fresh)
    # Once a run has gone on from the named checkpoint, the same command must resume that run, not start it over.
    is_same_command = saved is not None and saved.origin == fresh.origin and not _changed_settings(saved, fresh)
    if fresh.origin is None or is_same_command:
        if newest is None or saved is None:
            return None
        _refuse_changes(newest, saved, fresh, config, named=False)
        return str(newest)

    named = storage.as_path(fresh.origin)
    storage.verify(named, checkpoints.KIND)
    saved = checkpoints.read_progress(named, fresh)
    _refuse_changes(named, saved, fresh, config, named=True)
    if config.output_dir is not None and newest not in (None, named):
        _go_back(config.output_dir, stage, named, saved.step)
    return str(named)


def _go_back(output_dir: str, stage: str, named: epath.Path, step: int) -> None:
    """Sets aside the checkpoints after the named one, or all of them if that is another run's."""
    if named.parent != checkpoint_folder(output_dir, stage):
        set_aside(output_dir, stage)
        return
    log.set_aside(output_dir, stage)
    for path in checkpoints.list_checkpoints(named.parent):
        if int(path.name) > step:
            logger.warning("Moved the later checkpoint %s to %s.", path.name, storage.move_aside(path))


def _carry_over(path: epath.Path, fresh: Progress, config: TrainConfig) -> Progress:
    """The progress stored at `path`, under today's config."""
    saved = checkpoints.read_progress(path, fresh)
    num_steps = _num_steps(saved, fresh, config)
    is_same_warmup = config.warmup_for(num_steps) == config.warmup_for(saved.num_steps)
    is_same_schedule = num_steps == saved.num_steps or (config.lr_scheduler_type == "constant" and is_same_warmup)
    if not is_same_schedule:
        logger.warning(
            "The run was planned for %d steps and now has %d. It goes on from step %d under a recomputed schedule, "
            "so the result differs from that of a fresh run of %d steps.",
            *(saved.num_steps, num_steps, saved.step, num_steps),
        )
    origin = fresh.origin or saved.origin
    return dataclasses.replace(
        saved,
        fingerprint=fresh.fingerprint,
        settings=fresh.settings,
        length=fresh.length,
        num_steps=num_steps,
        digests=fresh.digests,
        origin=origin,
    )


def _num_steps(saved: Progress, fresh: Progress, config: TrainConfig) -> int:
    """A run keeps the length that it was planned with, until a key of its length changes."""
    return saved.num_steps if saved.length == fresh.length else config.steps_for(fresh.num_rows, saved.batch_size)


def _refuse_changes(path: epath.Path, saved: Progress, fresh: Progress, config: TrainConfig, named: bool) -> None:
    essentials = _changed_essentials(saved, fresh, config)
    settings = [] if named else _changed_settings(saved, fresh)
    changes = essentials + settings
    if not changes:
        return
    what = "; ".join(changes[:_MOST_LISTED])
    if len(changes) > _MOST_LISTED:
        what += f"; and {len(changes) - _MOST_LISTED} more"
    anew = "leave resume_from_checkpoint out" if named else f"choose another output or move {path.parent} away"
    go_on = "" if essentials else f" To go on under the new settings, set resume_from_checkpoint to {path}."
    raise ChangedError(
        f"Cannot resume from {path}, because this has changed: {what}. "
        f"Undo the change to resume, or {anew} to start anew.{go_on}",
        changes=what,
    )


def _changed_essentials(saved: Progress, fresh: Progress, config: TrainConfig) -> list[str]:
    """Lists the changes under which no run can go on."""
    changes = differences(saved.fingerprint, fresh.fingerprint)
    # On another number of devices the same keys give another batch, and the stored one is kept.
    if saved.batch_size != fresh.batch_size and saved.rows_per_device != fresh.rows_per_device:
        changes.append(
            f"per_device_batch_size x gradient_accumulation_steps (was {saved.rows_per_device}, "
            f"now {fresh.rows_per_device})"
        )
    num_steps = _num_steps(saved, fresh, config)
    if not changes and num_steps != saved.num_steps and num_steps <= saved.step:
        changes.append(f"the number of steps (was {saved.num_steps}, now {num_steps}, and {saved.step} are done)")
    return changes


def _changed_settings(saved: Progress, fresh: Progress) -> list[str]:
    """Lists the changes under which a run goes on only from a checkpoint that is named."""
    changes = differences(saved.settings, fresh.settings)
    for conditions, digests in fresh.digests.items():
        if conditions in saved.digests:
            changes += [name for name, digest in digests.items() if saved.digests[conditions].get(name) != digest]
    return changes


def _shapes_of(state: TrainState) -> dict[str, Any]:
    """The shape of each weight, and a digest of the rest, for the fingerprint."""

    def shapes(tree: Any) -> dict[str, str]:
        leaves = jax.tree.leaves_with_path(tree)
        return {jax.tree_util.keystr(p, simple=True, separator="/"): f"{x.dtype}{list(x.shape)}" for p, x in leaves}

    rest = storage.digest(shapes(state.replace(params=None)))
    return {
        "weights": shapes(state.params),
        "the optimizer's state": rest,
        "precision is fp16": hasattr(state, "loss_scale"),
    }
