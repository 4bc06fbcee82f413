import json
import os
import pathlib
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxdomain.training import read_log
from tests.training import toy, worker

pytestmark = pytest.mark.slow


@pytest.fixture
def start():
    processes = []
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAX_COMPILATION_CACHE_DIR": os.environ["JAXDOMAIN_TEST_CACHE"],
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def start(*arguments):
        inherited = {name: x for name, x in os.environ.items() if "proxy" not in name.lower() and "JAX_" not in name}
        process = subprocess.Popen(
            [sys.executable, "-m", "tests.training.worker", *map(str, arguments)],
            cwd=pathlib.Path(__file__).parents[2],
            env=inherited | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        processes.append(process)
        return process

    yield start
    for process in processes:
        process.kill()
        process.wait()


def finish(process, status=0):
    output, errors = process.communicate(timeout=400)
    assert process.returncode == status, errors
    return output, errors


def test_two_hosts_agree_with_one_take_over_from_it_stop_and_fail_together_and_hand_back(start, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    worker.fit(tmp_path, callback=toy.stop_at(2))
    alone = worker.fit(None)
    for process in [start("host", tmp_path, address, number) for number in range(2)]:
        output, errors = finish(process, 1)
        assert "Host 1 failed: Its disk is gone.\nAll hosts end." in errors and "Traceback" not in errors, errors
        (weights,) = re.findall(r"weights: (.*)", output)  # Gloo prints there too
        toy.assert_close(np.array(json.loads(weights)), alone.params["hidden"]["kernel"])
    assert (tmp_path / "checkpoints/train/7/arrays/ocdbt.process_1").exists()

    run = worker.fit(tmp_path)
    toy.assert_close(jax.tree.leaves((run.state, run.params)), jax.tree.leaves((alone.state, alone.params)))
    toy.assert_similar_records(read_log(tmp_path), alone.history)


def test_a_run_in_a_bucket_saves_prunes_and_resumes(start, bucket):
    for marker in ("run/", "run/checkpoints/", "run/checkpoints/train/"):
        bucket.put(marker, b"")
    output, _ = finish(start("in_bucket", "gs://bucket/run"))
    assert ("BATCH", None, {}) in bucket.requests
    assert "run/checkpoints/train/3/progress.json" not in bucket.downloads()  # though it was sealed
    stage = "run/checkpoints/train.old-1/"
    files = [name.removeprefix(stage) for name in bucket.objects if name.startswith(stage) and name != stage]
    assert not [name for name in bucket.objects if name.startswith("run/checkpoints/train/")]
    assert {name.split("/")[0] for name in files} == {"6", "8", "8.damaged-1"}
    assert {name[2:] for name in files if name.startswith("6/")} == {*json.loads(output), "manifest.json"}


def test_the_step_imports_nothing_of_the_loop_or_the_data():
    missing = ["filelock", "grain", "orbax", "polars", "pydantic", "safetensors", "tokenizers"]
    modules = "jaxdomain.training.step, jaxdomain.training.state, jaxdomain.objectives.causal"
    code = f"import sys; sys.modules.update(dict.fromkeys({missing})); import {modules}"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
