import json
import shutil
import subprocess
import sys

import polars as pl
import pytest


@pytest.mark.slow
def test_only_the_live_files_of_a_delta_table_in_a_bucket_are_fetched(tmp_path, pytestconfig):
    pytest.importorskip("deltalake")
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable]
    if not shutil.which("unshare") or subprocess.run([*isolated, "-c", ""], capture_output=True).returncode:
        pytest.skip("a network namespace cannot be made here")
    events = pl.DataFrame({"user": [1, 1, 2], "time": "2024-01-01", "kind": list("aba")})
    events.write_delta(tmp_path)
    events[:2].write_delta(tmp_path, mode="overwrite")

    command = [*isolated, "-m", "tests.storage.delta_in_bucket", tmp_path]
    printed = subprocess.run(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE, check=True, timeout=300).stdout
    result = json.loads(printed)
    assert result["events"] == 2
    assert sum(name.endswith(".parquet") for name in result["fetched"]) == 1
