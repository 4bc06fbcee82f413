import itertools
import json
import os
import subprocess
import sys

import polars as pl
import pytest

from jaxdomain import storage
from jaxdomain.errors import DamagedError, InputError, RunError


@pytest.fixture
def folder(tmp_path):
    with storage.write_folder(tmp_path / "thing", "saved model", answer=42) as draft:
        (draft / "inner").mkdir()
        (draft / "inner" / "data").write_bytes(b"some bytes")
    return tmp_path / "thing"


def test_a_sealed_folder_keeps_its_facts(folder):
    assert storage.verify(folder, "saved model")["facts"] == {"answer": 42}
    with pytest.raises(InputError, match="holds a saved model, not a checkpoint"):
        storage.verify(folder, "checkpoint")


def test_no_flipped_bit_goes_unnoticed(folder):
    for file in (folder / "inner" / "data", folder / storage.MANIFEST):
        original = file.read_bytes()
        for place in range(len(original)):
            file.write_bytes(original[:place] + bytes([original[place] ^ 1]) + original[place + 1 :])
            with pytest.raises(InputError):
                storage.verify(folder, "saved model")
        file.write_bytes(original)


def test_a_missing_file_is_named(folder):
    (folder / "inner" / "data").unlink()
    with pytest.raises(DamagedError, match="inner/data is missing"):
        storage.verify(folder, "saved model")


def test_a_newer_format_is_refused_by_name(folder):
    (folder / storage.MANIFEST).write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match=r"format_version 99.*Upgrade"):
        storage.verify(folder, "saved model")


def test_a_failed_write_leaves_what_was_there(folder):
    with pytest.raises(RunError, match="No space"), storage.write_folder(folder, "saved model") as draft:
        (draft / "half").write_text("x")
        raise OSError(28, "No space left on device")
    storage.verify(folder, "saved model")
    assert [path.name for path in folder.parent.iterdir()] == ["thing"]


def test_a_folder_that_is_in_the_way_is_moved_aside(folder):
    with storage.write_folder(folder, "saved model"):
        pass
    assert (folder.with_name("thing.old-1") / "inner" / "data").read_bytes() == b"some bytes"


@pytest.mark.parametrize("name", ["notes.json", storage.MANIFEST])
def test_a_folder_of_the_users_is_refused(tmp_path, name):
    (tmp_path / name).write_text('{"name": "my web app"}')
    with pytest.raises(InputError, match="not something that jaxdomain sealed"), storage.write_folder(tmp_path, "x"):
        pass


@pytest.mark.parametrize("path", ["file:///runs", "s3://bucket/runs"])
def test_an_address_that_is_not_supported_does_not_become_a_local_folder(path):
    with pytest.raises(InputError, match="only local and gs://"):
        storage.as_path(path)


def test_the_working_directory_is_never_moved_aside(folder, monkeypatch):
    monkeypatch.chdir(folder / "inner")
    for path in (".", ".."):
        with pytest.raises(InputError, match="working directory"), storage.write_folder(path, "saved model"):
            pass


def test_a_second_process_is_kept_out(tmp_path):
    code = "import sys; from jaxdomain import storage; storage.lock(sys.argv[1]).__enter__()"
    command = [sys.executable, "-c", code, tmp_path]
    with storage.lock(tmp_path):
        assert "Another run is using" in subprocess.run(command, capture_output=True, text=True).stderr
    subprocess.run(command, check=True)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs the device that is always full")
@pytest.mark.parametrize("write", [pl.DataFrame.write_parquet, pl.DataFrame.write_csv])
@pytest.mark.parametrize("opener", [storage.write_file, lambda path: storage.write_folder(path, "thing")])
def test_a_full_disk_is_reported_in_our_words_whichever_library_met_it(tmp_path, opener, write):
    with pytest.raises(RunError, match=r"Could not write \S*scores: .*No space left"), opener(tmp_path / "scores"):
        write(pl.DataFrame({"score": range(100_000)}), "/dev/full")
    assert not list(tmp_path.iterdir())


def test_a_place_that_cannot_be_written_is_named_and_a_bug_is_not_taken_for_one(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RunError, match=r"Could not write \S*file/scores"), storage.write_file(tmp_path / "file/scores"):
        pass
    with pytest.raises(KeyError), storage.write_file(tmp_path / "scores"):
        raise KeyError


def test_a_folder_of_another_kind_is_refused(folder):
    with pytest.raises(InputError, match="holds a saved model"), storage.write_folder(folder, "tokenizer"):
        pass


@pytest.fixture
def fail_at_rename(monkeypatch):
    """Makes the disk fail at the rename with this number, counted from 0."""

    def arm(number):
        calls, rename = itertools.count(), os.rename

        def failing(source, target):
            if next(calls) == number:
                raise OSError(5, "Input/output error")
            rename(source, target)

        monkeypatch.setattr(os, "rename", failing)

    return arm


@pytest.mark.parametrize("number", range(2))
def test_a_folder_that_cannot_be_put_in_place_leaves_the_old_one_there(folder, fail_at_rename, number):
    fail_at_rename(number)
    with pytest.raises(RunError), storage.write_folder(folder, "saved model", answer=43):
        pass
    assert storage.verify(folder, "saved model")["facts"] == {"answer": 42}


def write_both(folder, text):
    with storage.write_files(folder, "scores", "report") as draft:
        (draft / "scores").write_text(text)
        (draft / "report").write_text(text)


def texts_in(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.mark.parametrize("number", range(4))
def test_files_that_belong_together_are_all_old_or_all_new(tmp_path, fail_at_rename, number):
    (tmp_path / "notes").write_text("mine")
    write_both(tmp_path, "old")
    fail_at_rename(number)
    with pytest.raises(RunError):
        write_both(tmp_path, "new")
    assert texts_in(tmp_path) == {"notes": "mine", "scores": "old", "report": "old"}
    write_both(tmp_path, "new")
    assert texts_in(tmp_path) == {"notes": "mine", "scores": "new", "report": "new"}
