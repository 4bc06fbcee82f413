"""The other processes of test_processes.py: `python -m tests.training.worker FUNCTION ARGUMENTS`."""

import gc
import json
import os
import signal
import sys
import time

import jax
import pytest

from jaxdomain import storage
from jaxdomain.config.training import DistributedConfig
from jaxdomain.errors import ChangedError, InputError, Interrupted, RunError
from jaxdomain.training import Evaluation, Job, coordination, hosts, map_rows, read_checkpoint, read_log, set_aside
from tests.bucket import keep_orbax_here
from tests.training import toy
from tests.training.toy import VALID


def score(params, batch):
    return toy.apply(params, batch["x"])


def fit(output, **options):
    def eval_fn(params):
        return {"eval_last_score": map_rows(score, params, VALID, 2)[-1]}

    config = toy.CONFIG.replace(output_dir=output, parallelism="fsdp")
    return toy.fit(config, evaluation=Evaluation(VALID, eval_fn, keep_best=True), **options)


def host(output, address, number):
    """One of two hosts with two devices each. Only the second gets the signal."""
    jax.config.update("jax_num_cpu_devices", 2)
    hosts.initialize(DistributedConfig(coordinator_address=address, num_processes=2, process_id=number))

    def callback(record):
        if record["step"] == 4 and not hosts.is_first_host():
            os.kill(os.getpid(), signal.SIGTERM)

    from_the_start = fit(None, params=jax.device_put(toy.make_params()))
    print(f"weights: {from_the_start.params['hidden']['kernel'].tolist()}", flush=True)
    with pytest.raises(InputError, match="hosts were given different weights"):
        fit(None, params=jax.tree.map(lambda x: x + jax.process_index(), toy.make_params()))
    with pytest.raises(ChangedError, match="start anew") as refused:
        fit(output, job=Job(fingerprint={"data": "other"}))
    assert refused.value.changes == "data (was None, now other)"
    with pytest.raises(Interrupted) as stopped:
        fit(output, callback=callback)
    assert stopped.value.code == 143
    wait_and_fail_together()

    def fail_alone(record):
        if not hosts.is_first_host():
            raise InputError("Its disk is gone.")

    coordination.GRACE_SECONDS = 1
    fit(None, callback=fail_alone)  # the first host goes on into a collective


def wait_and_fail_together():
    first = hosts.is_first_host()
    assert hosts.on_first_host(lambda: hosts.on_first_host(lambda: [hosts.greatest(3)])) == [3]
    assert hosts.greatest(jax.process_index()) == 1
    with pytest.raises(ZeroDivisionError if first else RunError, match="division by zero"):
        hosts.on_first_host(lambda: 1 / 0)
    with pytest.raises(RunError if first else InputError, match="cannot see the file"), hosts.together():
        if not first:
            raise InputError("This host cannot see the file.")
        hosts.on_first_host(pytest.fail)

    # A host hears a signal while it waits. Here, the first host's work is to wait for that.
    def work():
        while not meeting._failure:
            time.sleep(0.05)

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(RunError if first else KeyboardInterrupt), coordination.meet() as meeting:
        signal.alarm(0 if first else 1)
        hosts.on_first_host(work)
        hosts.on_first_host(pytest.fail)


def in_bucket(output):
    keep_orbax_here()
    config = toy.CONFIG.replace(output_dir=output, save_total_limit=2)
    first = toy.fit(config, job=Job(attachments={"note": b"kept"}))
    stage = storage.as_path(output) / "checkpoints/train"
    params, attachments = read_checkpoint(stage / "8")
    toy.assert_equal(params, first.params)
    sealed = storage.verify(stage / "6", "checkpoint")["checksums"]
    (stage / "8/progress.json").write_text("damaged")
    second = toy.fit(config)
    toy.assert_equal(second.params, first.params)
    assert attachments == {"note": b"kept"} and read_log(output) == second.history
    set_aside(output, "train")
    print(json.dumps(list(sealed)))


if __name__ == "__main__":
    gc.set_threshold(50_000)  # as in conftest.py
    globals()[sys.argv[1]](*sys.argv[2:])
