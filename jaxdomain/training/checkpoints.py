"""Checkpoints: Orbax writes the arrays in the background, and the folder is sealed with checksums when it is whole.

checkpoints/STAGE/STEP/
    arrays/         weights, optimizer state, step and loss scale; the best weights so far, if they are kept
    progress.json   all else that the loop needs to go on
    attachments/    the caller's files
    manifest.json
"""

import concurrent.futures
import json
import logging
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax import traverse_util
from flax.training.train_state import TrainState
from jaxtyping import PyTree

from jaxdomain import storage, versions
from jaxdomain.config.training import TrainConfig
from jaxdomain.errors import DamagedError, RunError
from jaxdomain.provenance import as_stored
from jaxdomain.training import hosts
from jaxdomain.training.progress import Progress

logger = logging.getLogger(__name__)

KIND = "checkpoint"
EPOCH_SAVE_SECONDS = 30
"""An epoch's end is saved unless the last save is more recent than this."""


def checkpoint_folder(output_dir: storage.PathLike, stage: str) -> epath.Path:
    return storage.as_path(output_dir) / "checkpoints" / stage


class CheckpointWriter:
    """Writes and prunes one stage's checkpoints. All hosts call `is_due` and `save` together.

    Orbax's `CheckpointManager` is not used: it takes a damaged step for the latest, would prune older steps before the
    new one has its checksums, and loses the best step to a score that is NaN.
    """

    def __init__(self, folder: epath.Path, config: TrainConfig, attachments: Mapping[str, bytes]) -> None:
        self.folder = folder
        self._config = config
        self._attachments = attachments
        self._saved_step = -1
        self._saved_time = time.monotonic()
        # Orbax finds the parts of an OCDBT database by a glob, and writes an unreadable one where a path has brackets.
        self._writer = ocp.StandardCheckpointer(use_ocdbt="[" not in str(folder))
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._saving: concurrent.futures.Future[None] | None = None
        self._unmute: Callable[[], None] | None = _mute_failures()

    def is_due(self, progress: Progress) -> bool:
        """Whether this step is one to save. Raises if the save in the background has failed."""
        if self._saving is not None and self._saving.done():
            self.wait()
        if progress.step % self._config.save_steps == 0:
            return True
        if progress.step % progress.steps_per_epoch:
            return False
        is_long_ago = time.monotonic() - self._saved_time > EPOCH_SAVE_SECONDS
        return bool(hosts.greatest(is_long_ago))

    def save(self, state: TrainState, best_params: PyTree, progress: Progress, score: float | None) -> None:
        """Copies the state off the devices, and returns while it is being written. A lower `score` is better."""
        if progress.step == self._saved_step:
            return
        self.wait()
        self._saved_step = progress.step
        self._saved_time = time.monotonic()
        final = self.folder / str(progress.step)
        # A bucket cannot rename a folder. There, the manifest alone marks a checkpoint as whole.
        draft = final if storage.is_remote(final) else self.folder / f"{storage.DRAFT_PREFIX}{progress.step}"
        files = {f"attachments/{name}": data for name, data in self._attachments.items()}
        files["progress.json"] = json.dumps(as_stored(vars(progress))).encode()
        facts = {"step": progress.step, "score": score, "params": _list_weights(state.params)}
        try:
            self._writer.save(draft / "arrays", _flatten(_parts(state, best_params)))
        except Exception as error:
            raise self._failed(final, error) from error
        self._saving = self._thread.submit(self._finish, draft, final, files, facts)

    def wait(self) -> None:
        """Returns when the save in the background is whole, and raises if it has failed."""
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._thread.shutdown()
            self._writer.close()
            if self._unmute is not None:
                self._unmute()

    def _finish(self, draft: epath.Path, final: epath.Path, files: dict[str, bytes], facts: dict[str, Any]) -> None:
        try:
            self._writer.wait_until_finished()
            if not hosts.is_first_host():
                return
            for name, data in files.items():
                with storage.write_file(draft / name) as file:
                    file.write_bytes(data)
            storage.seal(draft, KIND, **facts)
            if draft != final:
                draft.rename(final)
            self._prune()
        except Exception as error:  # Orbax raises many kinds, even a bare Exception
            raise self._failed(final, error) from error

    def _failed(self, path: epath.Path, error: Exception) -> RunError:
        # asyncio would report each array's failed write again, whenever its task is collected.
        logging.getLogger("asyncio").addFilter(lambda record: "was never retrieved" not in record.getMessage())
        self._unmute = None  # the writes that Orbax abandoned fail one by one, also after `close`
        return RunError(
            f"Could not save the checkpoint {path}: {error}\nEarlier checkpoints are intact. "
            "Free some space or mend the cause, and run again to resume."
        )

    def _prune(self) -> None:
        """Deletes all checkpoints but the newest few and the best."""
        scores = {}
        for path in list_checkpoints(self.folder):
            try:
                scores[path] = storage.read_manifest(path, KIND)["facts"]["score"]
            except DamagedError as error:
                _set_aside(path, error)
        scored = [path for path, score in scores.items() if score is not None]
        best = min(scored, key=scores.__getitem__, default=None)
        for path in list(scores)[: -self._config.save_total_limit]:
            if path != best:
                _delete(path)


def list_checkpoints(folder: epath.Path) -> list[epath.Path]:
    """The step folders, oldest first, whole or not."""
    paths = [path for path in folder.iterdir() if path.name.isdecimal()] if folder.exists() else []
    return sorted(paths, key=lambda path: int(path.name))


def newest_whole(folder: epath.Path) -> epath.Path | None:
    """The newest checkpoint that matches its checksums. Newer ones that do not are set aside, with a warning."""
    storage.remove_drafts(folder)
    for path in reversed(list_checkpoints(folder)):
        try:
            storage.verify(path, KIND)
            return path
        except DamagedError as error:
            _set_aside(path, error)
    return None


def read_progress(path: epath.Path, fresh: Progress | None = None) -> Progress:
    """Reads a checkpoint's progress, in a form that can be compared with the `fresh` one of a run that starts today."""
    stored = json.loads((path / "progress.json").read_bytes())
    return Progress(**versions.upgrade_progress(path, stored, vars(fresh) if fresh else None))


def restore(path: epath.Path, state: TrainState, with_best: bool) -> tuple[TrainState, PyTree]:
    """The state and the best weights, or None. `state` gives the shapes and shardings, whichever mesh wrote them."""
    best = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), state.params) if with_best else None
    parts = _parts(state, best)
    with ocp.StandardCheckpointer() as reader:
        arrays = reader.restore(path / "arrays", _flatten(parts))

    def fill(part: str) -> PyTree:
        leaves, structure = jax.tree.flatten(parts[part])
        leaves = [arrays[f"{part}_{i}"] if x.size else _empty(x) for i, x in enumerate(leaves)]
        return jax.tree.unflatten(structure, leaves)

    return fill("rest").replace(params=fill("params")), fill("best")


def read_checkpoint(folder: storage.PathLike) -> tuple[PyTree, dict[str, bytes]]:
    """A checkpoint's weights, as nested dicts of NumPy arrays, and its attachments. Any mesh may have written it."""
    path = storage.as_path(folder)
    manifest = storage.verify(path, KIND)
    blanks = {tuple(name): np.empty(shape, jnp.dtype(dtype)) for name, shape, dtype in manifest["facts"]["params"]}
    targets = _flatten({"params": list(blanks.values())})
    how = dict.fromkeys(targets, ocp.RestoreArgs(restore_type=np.ndarray))
    with ocp.PyTreeCheckpointer() as reader:
        arrays = reader.restore(path / "arrays", ocp.args.PyTreeRestore(targets, how, partial_restore=True))
    params = {name: arrays.get(f"params_{i}", blank) for i, (name, blank) in enumerate(blanks.items())}
    attached = [name for name in manifest["checksums"] if name.startswith("attachments/")]
    attachments = {name.removeprefix("attachments/"): (path / name).read_bytes() for name in attached}
    return traverse_util.unflatten_dict(params), attachments


def _parts(state: TrainState, best_params: PyTree) -> dict[str, PyTree]:
    return {"params": state.params, "rest": state.replace(params=None), "best": best_params}


def _flatten(parts: Mapping[str, PyTree]) -> dict[str, Any]:
    """Numbers the arrays, so that any pytree can be stored. Orbax refuses empty ones, and they hold nothing."""
    return {f"{part}_{i}": x for part, tree in parts.items() for i, x in enumerate(jax.tree.leaves(tree)) if x.size}


def _list_weights(params: PyTree) -> list[Any]:
    """Each weight's path, shape and dtype, in the order of its number, so that it can be read without the model."""
    return [
        [[jax.tree_util.keystr((key,), simple=True) for key in path], x.shape, x.dtype.name]
        for path, x in jax.tree.leaves_with_path(params)
    ]


def _empty(x: Any) -> Any:
    """The array that `_flatten` left out."""
    return x if isinstance(x, np.ndarray) else jax.device_put(np.empty(x.shape, x.dtype), x.sharding)


def _delete(path: epath.Path) -> None:
    if storage.is_remote(path):
        path.rmtree()
        path.rmtree(missing_ok=True)  # where a folder has a placeholder object, the first may remove only that
        return
    # It is renamed first, so that a kill cannot leave half of a checkpoint under its name.
    path.rename(path.with_name(f"{storage.DRAFT_PREFIX}old-{path.name}")).rmtree()


def _set_aside(path: epath.Path, error: DamagedError) -> None:
    logger.warning("%s It was set aside as %s.", error, storage.move_aside(path, "damaged").name)


def _mute_failures() -> Callable[[], None]:
    """Keeps Orbax's threads from each printing the error that it then raises. Returns the function that undoes this."""
    absl = logging.getLogger("absl")
    hook = sys.unraisablehook

    def is_news(record: logging.LogRecord) -> bool:
        return not (record.exc_info and "orbax" in record.pathname)

    def undo() -> None:
        absl.removeFilter(is_news)
        sys.unraisablehook = hook

    absl.addFilter(is_news)
    sys.unraisablehook = lambda event: None if str(event.exc_value) == "Event loop is closed" else hook(event)
    return undo
