"""A sealed folder has a `manifest.json` with its kind, its format version and a checksum of every other file."""

import base64
import concurrent.futures
import contextlib
import hashlib
import json
import pathlib
from collections.abc import Iterable, Iterator
from typing import Any

from etils import epath

from jaxdomain.errors import DamagedError, InputError
from jaxdomain.storage import bucket
from jaxdomain.storage.files import (
    DRAFT_PREFIX,
    draft_of,
    move_aside,
    place_aside,
    rename_all,
    sync,
    write_file,
    writing,
)
from jaxdomain.storage.paths import PathLike, as_path, is_remote, list_files

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
README = "README.md"
"""The one file of a sealed folder that has no checksum, so that its owner can edit it."""
_CRC32C = "crc32c:"
"""Starts a checksum that a bucket gave. Any other is a SHA-256."""


def digest(value: Any) -> str:
    """A fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@contextlib.contextmanager
def write_folder(path: PathLike, kind: str, **facts: Any) -> Iterator[pathlib.Path]:
    """Yields a local folder to fill, which is sealed and appears at `path` when the block ends.

    An earlier folder of the same kind is moved aside, and anything else at `path` is refused. `facts` are kept in the
    manifest.
    """
    target = as_path(path)
    check_destination(target, kind)
    with writing(target), draft_of(target) as draft:
        draft.mkdir()
        yield draft
        seal(draft, kind, **facts)
        if is_remote(target):
            _upload(draft, target)
        else:
            _move(draft, target)


def check_destination(path: PathLike, kind: str) -> None:
    """Refuses, before any work is done, a path at which `write_folder` would not write a folder of this kind."""
    target = as_path(path)
    if pathlib.Path.cwd().is_relative_to(target):
        raise InputError(f"{target} is or holds the working directory. Name a new folder to write.")
    with writing(target):
        is_unfinished_upload = (target / DRAFT_PREFIX).exists()
        if _is_free(target) or is_unfinished_upload:
            return
        found = kind_of(target)
    if found != kind:
        what = f"holds a {found}" if found else "is not something that jaxdomain sealed"
        raise InputError(f"{target} exists and {what}. Name a new or empty folder, or an earlier {kind}, to write.")


def kind_of(folder: PathLike) -> str | None:
    """What a sealed folder says it is, even if it has been damaged since. Anything else has no kind."""
    try:
        manifest = json.loads((as_path(folder) / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    is_ours = isinstance(manifest, dict) and "format_version" in manifest  # other programs write a manifest.json too
    return manifest.get("kind") if is_ours else None


def seal(folder: PathLike, kind: str, **facts: Any) -> None:
    """Writes the manifest of a finished folder. Nothing is downloaded for it where a bucket has the checksums."""
    root = as_path(folder)
    listed = _listed(root)
    names = [name for name in listed if name not in (MANIFEST, README, DRAFT_PREFIX)]
    checksums = {name: listed[name] or _sha256(_blocks(root / name)) for name in names}
    _write_manifest(root, {"kind": kind, "format_version": FORMAT_VERSION, "facts": facts, "checksums": checksums})


def add_facts(folder: PathLike, kind: str, **facts: Any) -> None:
    """Adds to the facts in a sealed folder's manifest, or replaces some. Its files stay as they are."""
    manifest = read_manifest(folder, kind)
    _write_manifest(as_path(folder), manifest | {"facts": manifest["facts"] | facts})


def _write_manifest(root: epath.Path, manifest: dict[str, Any]) -> None:
    with write_file(root / MANIFEST) as file:
        file.write_text(json.dumps(manifest | {"digest": digest(manifest)}, indent=1), encoding="utf-8")


def read_manifest(folder: PathLike, *kinds: str) -> dict[str, Any]:
    """The manifest of a sealed folder of one of these kinds. The other files are not checked: see `verify`."""
    root = as_path(folder)
    wanted = " or ".join(kinds)
    if not root.exists():
        raise InputError(f"There is no {wanted} at {root}: it does not exist.")
    if not root.is_dir() or not (root / MANIFEST).exists():
        raise DamagedError(f"{root} is not a jaxdomain {wanted}, or is incomplete: it has no {MANIFEST}.")
    try:
        manifest = json.loads((root / MANIFEST).read_bytes())
        version = int(manifest["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{root / MANIFEST} is damaged, or was not written by jaxdomain.") from error
    check_version(root, version)
    if manifest.pop("digest", None) != digest(manifest):
        raise DamagedError(f"{root / MANIFEST} is damaged: it does not match its checksum.")
    if manifest["kind"] not in kinds:
        raise InputError(f"{root} holds a {manifest['kind']}, not a {wanted}.")
    return manifest


def check_version(path: epath.Path, version: int) -> None:
    """Refuses what a later release has stored. `jaxdomain.versions` opens what an earlier one has."""
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version {version}, which is newer than this jaxdomain reads ({FORMAT_VERSION}). "
            "Upgrade jaxdomain."
        )


def verify(folder: PathLike, *kinds: str) -> dict[str, Any]:
    """Checks every file of a sealed folder against its checksum, and returns the manifest."""
    root = as_path(folder)
    manifest = read_manifest(root, *kinds)
    listed = _listed(root)
    for name, checksum in manifest["checksums"].items():
        if name not in listed:
            raise DamagedError(f"{root} is damaged: {name} is missing.")
        if checksum.startswith(_CRC32C):
            found = listed[name] or _crc32c(_blocks(root / name))
        else:
            found = _sha256(_blocks(root / name))
        if found != checksum:
            raise DamagedError(f"{root} is damaged: {name} does not match its checksum.")
    return manifest


def has_checksum(data: bytes, checksum: str) -> bool:
    """Whether a file's content matches its checksum in a manifest."""
    checksum_of = _crc32c if checksum.startswith(_CRC32C) else _sha256
    return checksum_of([data]) == checksum


def read_sealed(folder: epath.Path, checksums: dict[str, str], name: str) -> bytes:
    """One file of a sealed folder that is too large to `verify` whole, checked against its manifest's `checksums`."""
    try:
        data = (folder / name).read_bytes()
    except FileNotFoundError:
        raise DamagedError(f"{folder} is damaged: {name} is missing. Delete the folder, and make it again.") from None
    if not has_checksum(data, checksums[name]):
        raise DamagedError(
            f"{folder} is damaged: {name} does not match its checksum. Delete the folder, and make it again."
        )
    return data


def _move(draft: pathlib.Path, target: epath.Path) -> None:
    for name in list_files(draft):
        sync(draft / name)
    if target.exists() and _is_free(target):
        target.rmdir()
    leaving = [(target, place_aside(target))] if target.exists() else []
    rename_all([*leaving, (as_path(draft), target)])


def _upload(draft: pathlib.Path, target: epath.Path) -> None:
    """A bucket cannot rename a folder. So the manifest goes last, and until then a mark says whose the files are."""
    if not _is_free(target):
        move_aside(target)
    (target / DRAFT_PREFIX).write_bytes(b"")
    names = [name for name in list_files(draft) if name != MANIFEST]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: bucket.upload(draft / name, target / name), names))
    bucket.upload(draft / MANIFEST, target / MANIFEST)
    (target / DRAFT_PREFIX).unlink()


def _is_free(path: epath.Path) -> bool:
    """Whether there is nothing at a path, or an empty folder. In a bucket, epath would count the folder's marker."""
    if not path.exists():
        return True
    return path.is_dir() and not (list_files(path) if is_remote(path) else any(path.iterdir()))


def _listed(folder: epath.Path) -> dict[str, str | None]:
    """Each file, with the checksum that its bucket keeps of it, if any."""
    if not is_remote(folder):
        return dict.fromkeys(list_files(folder))
    objects = sorted(bucket.objects(folder).items())
    return {name: _CRC32C + facts["crc32c"] if "crc32c" in facts else None for name, facts in objects}


def _sha256(blocks: Iterable[bytes]) -> str:
    return _digest_of(blocks, hashlib.sha256()).hex()


def _crc32c(blocks: Iterable[bytes]) -> str:
    """The checksum that a bucket would give, to check a local copy of a folder that was sealed there."""
    import google_crc32c

    return _CRC32C + base64.b64encode(_digest_of(blocks, google_crc32c.Checksum())).decode()


def _digest_of(blocks: Iterable[bytes], checksum: Any) -> bytes:
    for block in blocks:
        checksum.update(block)
    return checksum.digest()


def _blocks(path: epath.Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(1 << 22), b"")
