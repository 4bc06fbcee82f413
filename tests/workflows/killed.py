"""The command line, in a process that sends itself SIGKILL at a chosen point: `python -m ... POINT ARGUMENTS`."""

import gc
import os
import signal
import sys

from jaxdomain import storage
from jaxdomain.cli import main
from jaxdomain.scoring import blocks
from jaxdomain.training.reporting import Reporter
from tests.bucket import keep_orbax_here

point, seal, write = sys.argv[1], storage.seal, Reporter.write


def reach(here):
    if here == point:
        os.kill(os.getpid(), signal.SIGKILL)


def sealing(folder, kind, **facts):
    reach(f"{kind} {facts['step']}" if "step" in facts else kind)  # its files are written, and it is not yet whole
    seal(folder, kind, **facts)


def writing(self, record):
    write(self, record)
    reach(f"{record['stage']} {record['step']}")


storage.seal = storage.folders.seal = sealing
Reporter.write = writing
blocks._PART = 50  # so that hosts have partitions to divide
keep_orbax_here()
gc.set_threshold(50_000)  # as in conftest.py
main(sys.argv[2:])
