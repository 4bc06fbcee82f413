"""A sealed folder has a `manifest.json` with its kind, its format version and a checksum of every other file."""

import base64
import concurrent.futures
import contextlib
import hashlib
import json
import os
import pathlib
from collections.abc import Iterable, Iterator
from typing import Any

from etils import epath

from jaxdomain.errors import DamagedError, InputError
from jaxdomain.storage import bucket
from jaxdomain.storage.files import DRAFT_PREFIX, draft_of, move_aside, sync, write_file, writing
from jaxdomain.storage.paths import PathLike, as_path, is_remote, list_files

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
_CRC32C = "crc32c:"
"""Starts a checksum that a bucket gave. Any other is a SHA-256."""


def digest(value: Any) -> str:
    """A fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@contextlib.contextmanager
def write_folder(path: PathLike, kind: str, **facts: Any) -> Iterator[pathlib.Path]:
    """Yields a local folder to fill, which is sealed and appears at `path` when the block ends.

    A sealed folder at `path` is moved aside, and anything else there is refused. `facts` are kept in the manifest.
    """
    target = as_path(path)
    if pathlib.Path.cwd().is_relative_to(target):
        raise InputError(f"{target} is or holds the working directory. Name a new folder to write.")
    with writing(target):
        is_taken = target.exists() and not _is_empty(target)
        if is_taken and not _is_ours(target):
            raise InputError(f"{target} exists, and is not something that jaxdomain wrote. Name a new folder to write.")
        with draft_of(target) as draft:
            draft.mkdir()
            yield draft
            seal(draft, kind, **facts)
            if is_taken:
                move_aside(target)
            if is_remote(target):
                _upload(draft, target)
            else:
                for name in list_files(draft):
                    sync(draft / name)
                os.replace(draft, target)


def seal(folder: PathLike, kind: str, **facts: Any) -> None:
    """Writes the manifest of a finished folder. Nothing is downloaded for it where a bucket has the checksums."""
    root = as_path(folder)
    listed = _listed(root)
    names = [name for name in listed if name not in (MANIFEST, DRAFT_PREFIX)]
    checksums = {name: listed[name] or _sha256(_blocks(root / name)) for name in names}
    manifest = {"kind": kind, "format_version": FORMAT_VERSION, "facts": facts, "checksums": checksums}
    with write_file(root / MANIFEST) as file:
        file.write_text(json.dumps(manifest | {"digest": digest(manifest)}, indent=1), encoding="utf-8")


def read_manifest(folder: PathLike, *kinds: str) -> dict[str, Any]:
    """The manifest of a sealed folder of one of these kinds. The other files are not checked: see `verify`."""
    root, wanted = as_path(folder), " or ".join(kinds)
    if not root.exists():
        raise InputError(f"There is no {wanted} at {root}: it does not exist.")
    if not root.is_dir() or not (root / MANIFEST).exists():
        raise DamagedError(f"{root} is not a jaxdomain {wanted}, or is incomplete: it has no {MANIFEST}.")
    try:
        manifest = json.loads((root / MANIFEST).read_bytes())
        version = int(manifest["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{root / MANIFEST} is damaged, or was not written by jaxdomain.") from error
    if version > FORMAT_VERSION:
        raise InputError(
            f"{root} has format_version {version}, which is newer than this jaxdomain reads ({FORMAT_VERSION}). "
            "Upgrade jaxdomain."
        )
    if manifest.pop("digest", None) != digest(manifest):
        raise DamagedError(f"{root / MANIFEST} is damaged: it does not match its checksum.")
    if manifest["kind"] not in kinds:
        raise InputError(f"{root} holds a {manifest['kind']}, not a {wanted}.")
    return manifest


def verify(folder: PathLike, *kinds: str) -> dict[str, Any]:
    """Checks every file of a sealed folder against its checksum, and returns the manifest."""
    root = as_path(folder)
    manifest, listed = read_manifest(root, *kinds), _listed(root)
    for name, checksum in manifest["checksums"].items():
        if name not in listed:
            raise DamagedError(f"{root} is damaged: {name} is missing.")
        blocks = _blocks(root / name)
        if checksum != ((listed[name] or _crc32c(blocks)) if checksum.startswith(_CRC32C) else _sha256(blocks)):
            raise DamagedError(f"{root} is damaged: {name} does not match its checksum.")
    return manifest


def has_checksum(data: bytes, checksum: str) -> bool:
    return (_crc32c if checksum.startswith(_CRC32C) else _sha256)([data]) == checksum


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


def _upload(draft: pathlib.Path, target: epath.Path) -> None:
    """A bucket cannot rename a folder. So the manifest goes last, and until then a mark says whose the files are."""
    (target / DRAFT_PREFIX).write_bytes(b"")
    names = [name for name in list_files(draft) if name != MANIFEST]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: bucket.upload(draft / name, target / name), names))
    bucket.upload(draft / MANIFEST, target / MANIFEST)
    (target / DRAFT_PREFIX).unlink()


def _is_empty(path: epath.Path) -> bool:
    """Whether this is a folder with nothing in it. In a bucket, epath would count the folder's own marker."""
    return path.is_dir() and not (list_files(path) if is_remote(path) else any(path.iterdir()))


def _is_ours(folder: epath.Path) -> bool:
    """Whether a folder was written here, even if in part or damaged since. Other programs write a manifest.json too."""
    if (folder / DRAFT_PREFIX).exists():
        return True
    return (folder / MANIFEST).exists() and b'"format_version"' in (folder / MANIFEST).read_bytes()


def _listed(folder: epath.Path) -> dict[str, str | None]:
    """Each file, with the checksum that its bucket keeps of it, if any."""
    if not is_remote(folder):
        return dict.fromkeys(list_files(folder))
    objects = sorted(bucket.objects(folder).items())
    return {name: _CRC32C + facts["crc32c"] if "crc32c" in facts else None for name, facts in objects}


def _sha256(blocks: Iterable[bytes]) -> str:
    return _digest_of(blocks, hashlib.sha256()).hex()


def _crc32c(blocks: Iterable[bytes]) -> str:
    """For a folder that was sealed in a bucket."""
    import google_crc32c

    return _CRC32C + base64.b64encode(_digest_of(blocks, google_crc32c.Checksum())).decode()


def _digest_of(blocks: Iterable[bytes], checksum: Any) -> bytes:
    for block in blocks:
        checksum.update(block)
    return checksum.digest()


def _blocks(path: epath.Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(1 << 22), b"")
