"""Writing, moving and locking, such that a kill or a failure leaves what was there."""

import contextlib
import io
import itertools
import os
import pathlib
import re
import tempfile
import uuid
import weakref
from collections.abc import Iterator, Sequence

import filelock
from etils import epath

from jaxdomain.errors import InputError, RunError
from jaxdomain.storage import bucket
from jaxdomain.storage.paths import PathLike, as_path, is_io_failure, is_remote

DRAFT_PREFIX = ".jaxdomain-draft-"
"""Of a local folder that is still being written or deleted. In a bucket, a file of this name marks such a folder."""


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Says so in our words if the disk or the bucket fails in this block, whichever library was writing."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError | RunError) or not is_io_failure(error):
            raise
        final_path = re.sub(f"{re.escape(DRAFT_PREFIX)}[^/]*/", "", os.fspath(path))
        raise RunError(
            f"Could not write {final_path}: {error}\nCheck the space and the permissions, and run again."
        ) from error


@contextlib.contextmanager
def write_file(path: PathLike) -> Iterator[pathlib.Path]:
    """Yields a local path to write to, whose content replaces `path` in one step when the block ends."""
    target = as_path(path)
    with writing(target):
        _check_is_no_folder(target)
        with draft_of(target) as draft:
            yield draft
            if is_remote(target):
                bucket.upload(draft, target)
            else:
                sync(draft)
                os.replace(draft, target)


@contextlib.contextmanager
def write_files(folder: PathLike, *names: str) -> Iterator[pathlib.Path]:
    """Yields a local folder to write files of these names to, which replace those of `folder` when the block ends.

    A failure leaves all the old files. The last name is the first to go and the last to come, so wherever that file
    is found, even after a kill, the others belong to it. Any other file of `folder` is left alone.
    """
    root = as_path(folder)
    with writing(root):
        for name in names:
            _check_is_no_folder(root / name)
        with draft_of(root / names[-1]) as draft:
            yield draft.parent
            with _within_reach(draft.parent, root, names) as new:
                leaving = [(root / name, new / f"{name}.old") for name in reversed(names) if (root / name).exists()]
                coming = [(new / name, root / name) for name in names]
                rename_all(leaving + coming)


@contextlib.contextmanager
def _within_reach(draft: pathlib.Path, root: epath.Path, names: Sequence[str]) -> Iterator[epath.Path]:
    """A folder in which the draft's files are safely stored, and from which a rename takes them to `root`."""
    if not is_remote(root):
        for name in names:
            sync(draft / name)
        yield as_path(draft)
        return
    uploaded = root / draft.name
    try:
        for name in names:
            bucket.upload(draft / name, uploaded / name)
        yield uploaded
    finally:
        uploaded.rmtree(missing_ok=True)


def rename_all(moves: Sequence[tuple[epath.Path, epath.Path]]) -> None:
    """Renames each source to its target, in order. If one fails, those before it are undone."""
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()


def _check_is_no_folder(path: epath.Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")


@contextlib.contextmanager
def draft_of(path: epath.Path) -> Iterator[pathlib.Path]:
    """A name in a scratch folder, from which a rename or an upload reaches `path`."""
    beside = None if is_remote(path) else os.fspath(path.parent)
    if beside is not None:
        os.makedirs(beside, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=beside) as folder:
        yield pathlib.Path(folder, path.name)


class Scratch:
    """A folder that is deleted with this object: in `parent`, or else in TMPDIR. A copy in a task only uses it."""

    def __init__(self, parent: epath.Path | None = None) -> None:
        self._path = (parent or as_path(tempfile.gettempdir())) / f"{DRAFT_PREFIX}{uuid.uuid4().hex}"
        weakref.finalize(self, self._path.rmtree, missing_ok=True)

    @property
    def path(self) -> epath.Path:
        """It is made when it is first needed, for this user's eyes alone."""
        if not is_remote(self._path):
            with writing(self._path):
                self._path.mkdir(0o700, parents=True, exist_ok=True)
        return self._path

    @contextlib.contextmanager
    def write(self) -> Iterator[tuple[epath.Path, io.BufferedWriter]]:
        """A new file. Its name is never used again, so a task that is repeated cannot meet its earlier self."""
        path = self.path / uuid.uuid4().hex
        with write_file(path) as draft, draft.open("wb") as file:
            yield path, file

    def read(self, name: str) -> bytes:
        return (self._path / name).read_bytes()


def sync(path: pathlib.Path) -> None:
    """Waits until a file is on the disk, so that a loss of power cannot leave it empty under its final name."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def move_aside(path: PathLike, reason: str = "old") -> epath.Path:
    """Renames `path` to the first free `NAME.REASON-N` beside it, keeping a file's ending, and returns that."""
    source = as_path(path)
    target = place_aside(source, reason)
    with writing(target):
        source.rename(target)
    return target


def place_aside(path: epath.Path, reason: str = "old") -> epath.Path:
    """Where `move_aside` would move a path to."""
    suffix = "" if path.is_dir() else path.suffix
    stem = path.name.removesuffix(suffix)
    places = (path.with_name(f"{stem}.{reason}-{number}{suffix}") for number in itertools.count(1))
    return next(place for place in places if not place.exists())


@contextlib.contextmanager
def lock(folder: PathLike) -> Iterator[None]:
    """Keeps other processes out of a local folder. The system frees the lock however its holder ends."""
    if is_remote(folder):
        yield
        return
    try:
        as_path(folder).mkdir(parents=True, exist_ok=True)
        held = filelock.FileLock(as_path(folder) / ".lock", is_singleton=True).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another run is using {folder}. Wait for it to end, or choose another output.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error}. Choose another output.") from error
    with held:
        yield


def starting_with(folder: PathLike, *prefixes: str) -> list[epath.Path]:
    """What a folder holds under such names, if it exists. A glob would take the folder's own name for a pattern."""
    found = as_path(folder).iterdir() if as_path(folder).exists() else ()
    return sorted(path for path in found if path.name.startswith(prefixes))


def remove_drafts(folder: PathLike) -> None:
    """Deletes what a killed process left half written. Call it only while holding the folder's lock."""
    for draft in starting_with(folder, DRAFT_PREFIX):
        draft.rmtree()
