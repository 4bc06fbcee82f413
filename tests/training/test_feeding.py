import os
import signal
import sys
import threading
import types

import grain
import joblib
import numpy as np
import pytest

from jaxdomain.config.training import TrainConfig
from jaxdomain.errors import InputError, RunError
from jaxdomain.training.batches import Batches
from jaxdomain.training.feeding import Workers, read_ahead


@pytest.mark.parametrize(
    ("platform", "cores", "setting", "portable", "expected"),
    [
        ("cpu", 64, None, True, Workers(0, False)),
        ("tpu", 64, None, True, Workers(16, True)),
        ("gpu", 12, None, True, Workers(10, True)),
        ("gpu", 1, None, True, Workers(0, True)),
        ("gpu", 64, None, False, Workers(0, False)),
        ("gpu", 64, 0, True, Workers(0, True)),
        ("cpu", 2, 3, False, Workers(3, False)),
    ],
)
def test_workers_follow_from_the_cores_and_the_devices(monkeypatch, platform, cores, setting, portable, expected):
    monkeypatch.setattr(joblib, "cpu_count", lambda: cores)
    devices = [types.SimpleNamespace(platform=platform)] * 8
    assert Workers.choose(TrainConfig(dataloader_num_workers=setting), devices, portable) == expected


@pytest.mark.parametrize("are_processes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_workers_make_the_same_batches_and_pass_an_error_on(are_processes):
    def make_row(number):
        print("this must not get into a batch")
        if number == 9:
            raise InputError("Row 9 is bad.")
        return {"number": np.int64(number), "process": np.int64(os.getpid())}

    batches = Batches(grain.MapDataset.range(10).map(make_row), 2, np.arange(2))
    ahead = read_ahead(batches, range(1, 9), Workers(2, are_processes))
    made = [next(ahead) for _ in range(3)]
    assert [batch["number"].tolist() for batch in made] == [[2, 3], [4, 5], [6, 7]]
    with pytest.raises(InputError, match="Row 9 is bad"):
        next(ahead)

    makers = {int(batch["process"][0]) for batch in made}
    assert (os.getpid() in makers) != are_processes
    for process in makers - {os.getpid()}:
        with pytest.raises(ProcessLookupError):
            os.getpgid(process)


@pytest.mark.slow
def test_a_worker_outlives_a_request_to_stop_and_its_death_is_an_error():
    def make_row(number):
        os.kill(os.getpid(), signal.SIGKILL if number else signal.SIGTERM)
        return np.int64(7)

    batches = Batches(grain.MapDataset.range(2).map(make_row), 1, np.arange(1))
    ahead = read_ahead(batches, range(2), Workers(1, are_processes=True))
    assert next(ahead).tolist() == [7]
    with pytest.raises(RunError, match=r"ended with the status -9.*dataloader_num_workers"):
        next(ahead)


@pytest.mark.slow
def test_a_file_in_the_working_folder_hides_no_module_from_a_worker(tmp_path, monkeypatch):
    (tmp_path / "joblib.py").write_text("raise SystemExit(1)")
    monkeypatch.setattr(sys, "path", [os.path.abspath(folder) for folder in sys.path])
    monkeypatch.chdir(tmp_path)
    batches = Batches(grain.MapDataset.range(1).map(np.int64), 1, np.arange(1))
    assert [batch.tolist() for batch in read_ahead(batches, range(1), Workers(1, are_processes=True))] == [[0]]


def test_rows_that_cannot_be_sent_name_the_remedy():
    lock = threading.Lock()
    batches = Batches(grain.MapDataset.range(2).map(lambda _: lock.locked()), 1, np.arange(1))
    with pytest.raises(InputError, match="Set dataloader_num_workers: 0"):
        next(read_ahead(batches, range(2), Workers(1, are_processes=True)))
