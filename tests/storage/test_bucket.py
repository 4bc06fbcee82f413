"""`gs://` paths, through gcsfs's default class and a stand-in server."""

import io
import os
import subprocess
import sys

import gcsfs
import polars as pl
import pytest

from jaxdomain import storage
from jaxdomain.errors import DamagedError, InputError, RunError
from jaxdomain.schema import Schema
from jaxdomain.tables import read_events

SCHEMA = Schema(user="user", time="time", fields={"kind": "category"})


def write(path, **files):
    with storage.write_folder(path, "thing") as draft:
        for name, data in files.items():
            (draft / name).write_bytes(data)


@pytest.mark.parametrize("path", ["events.parquet", "events.parquet/", "events.parquet/*/*", "**/part-*.parquet"])
def test_a_spark_folder_with_marker_objects_is_read_like_a_local_one(bucket, path):
    frame = pl.DataFrame({"user": [1, 1, 2], "time": ["2024-01-01", "2024-01-02", "2024-01-03"], "kind": list("aba")})
    for name in ("events.parquet/", "events.parquet/_SUCCESS"):
        bucket.put(name, b"")
    for (kind,), part in frame.group_by("kind"):
        part.drop("kind").write_parquet(data := io.BytesIO())
        bucket.put(f"events.parquet/kind={kind}/", b"")
        bucket.put(f"events.parquet/kind={kind}/part-0.parquet", data.getvalue())
    assert read_events(f"gs://bucket/{path}", SCHEMA).fingerprint() == read_events(frame, SCHEMA).fingerprint()


def test_a_bucket_that_refuses_is_named_without_a_traceback(bucket, caplog):
    bucket.refuse = lambda *_: 401
    with pytest.raises(InputError, match=r"Cannot read gs://bucket/events.csv: .*401"):
        read_events("gs://bucket/events.csv", SCHEMA)
    with pytest.raises(RunError, match=r"Could not write gs://bucket/model: .*401"):
        write("gs://bucket/model")
    assert not caplog.records


def test_an_upload_that_is_interrupted_leaves_the_old_file(bucket, monkeypatch):
    data, send = bytes(range(256)) * 24_000, gcsfs.core.upload_chunk

    async def send_a_part(fs, location, chunk, offset, size, kind):
        await send(fs, location, chunk[: 1 << 20], offset, size, kind)
        raise OSError("The connection was lost")

    with storage.write_file("gs://bucket/scores") as file:
        file.write_bytes(data)
    monkeypatch.setattr(gcsfs.core, "upload_chunk", send_a_part)
    with pytest.raises(RunError, match="connection was lost"), storage.write_file("gs://bucket/scores") as file:
        file.write_bytes(data[::-1])
    assert bucket.read("scores") == data


def test_a_folder_whose_upload_failed_is_not_whole_and_can_be_written_again(bucket):
    bucket.put("model/", b"")  # as "Create folder" in the console leaves it
    bucket.refuse = lambda method, name, _: 403 if (method, name) == ("POST", "model/second") else None
    with pytest.raises(RunError, match="Forbidden"):
        write("gs://bucket/model", first=b"1", second=b"2")
    with pytest.raises(DamagedError, match="incomplete"):
        storage.verify("gs://bucket/model", "thing")
    bucket.refuse = lambda *_: None
    write("gs://bucket/model", second=b"2")
    storage.verify("gs://bucket/model", "thing")
    assert storage.list_files("gs://bucket/model") == ["manifest.json", "second"]
    assert bucket.read("model.old-1/first") == b"1"


def test_sealing_and_verifying_download_nothing_and_notice_a_flipped_bit(bucket, tmp_path):
    for name, data in {"8/": b"", "8/arrays/": b"", "8/arrays/data": b"123456789"}.items():
        bucket.put(name, data)
    storage.seal("gs://bucket/8", "checkpoint")
    # 0xE3069283 is the standard's check value.
    assert storage.verify("gs://bucket/8", "checkpoint")["checksums"] == {"arrays/data": "crc32c:4waSgw=="}
    assert bucket.downloads() == {"8/manifest.json"}

    (tmp_path / "arrays").mkdir()
    for name in storage.list_files("gs://bucket/8"):
        storage.download(f"gs://bucket/8/{name}", tmp_path / name)
    storage.verify(tmp_path, "checkpoint")
    bucket.put("8/arrays/data", b"123456788")
    (tmp_path / "arrays/data").write_bytes(b"123456788")
    for folder in ("gs://bucket/8", tmp_path):
        with pytest.raises(DamagedError, match="arrays/data does not match"):
            storage.verify(folder, "checkpoint")


def test_files_that_belong_together_stay_old_if_one_cannot_be_uploaded(bucket):
    def write_both(text):
        with storage.write_files("gs://bucket/results", "scores", "report") as draft:
            (draft / "scores").write_text(text)
            (draft / "report").write_text(text)

    def texts():
        folder = storage.as_path("gs://bucket/results")
        return {name: (folder / name).read_text() for name in storage.list_files(folder)}

    write_both("first")
    write_both("second")
    with pytest.raises(RunError), storage.write_files("gs://bucket/results", "scores", "report") as draft:
        (draft / "scores").write_text("third")
    assert texts() == {"scores": "second", "report": "second"}


def test_epath_is_kept_from_an_installed_tensorflow(tmp_path):
    """Only a local path is used: with TensorFlow, epath would ask Google about a bucket."""
    (tmp_path / "tensorflow.py").touch()
    code = "from jaxdomain import storage; from etils.epath import gpath; storage.as_path('.').exists(); "
    code += "print(gpath._is_tf_installed())"
    variables = {name: value for name, value in os.environ.items() if name != "EPATH_USE_TF"}
    process = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert process.stdout == "False\n", process.stderr
