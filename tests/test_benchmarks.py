import json
import math
import subprocess
import sys

import pytest

from tests.reference import ROOT

ABSENT = "pydantic grain orbax polars tokenizers safetensors sklearn filelock tyro torch"


@pytest.mark.slow
def test_the_step_benchmark_runs_on_a_bare_accelerator_image():
    code = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT.split()}))
runpy.run_path("benchmarks/step.py", run_name="__main__")
"""
    flags = "--rows=1", "--length=16", "--vocab=64", "--repeats=1"
    printed = subprocess.run([sys.executable, "-c", code, *flags], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    assert json.loads(printed)["loss"] == pytest.approx(math.log(64), abs=0.2)
