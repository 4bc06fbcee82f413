"""Pre-training rows a second on one core: python benchmarks/rows.py DATA_DIR [LOG ...] [--release CHECKOUT]

It counts CPU time, with events and with visits of a day, and with and without the targets of `forecast`. A release
makes its rows from the same histories, in a process of its own.
"""

import argparse
import json
import os
import pathlib
import pickle
import subprocess
import sys
import tempfile
import time
from typing import Any

import jax
import numpy as np

import jaxdomain as jd
from jaxdomain.config.durations import DAY
from jaxdomain.histories import Histories
from jaxdomain.objectives.pretraining import OBJECTIVES
from jaxdomain.objectives.rows import ObjectiveRows

try:
    from jaxdomain.objectives.observed import Observed, Timeline
except ImportError:  # in the release that this file also runs under
    from jaxdomain.objectives.objective import Observed, Timeline

HERE = pathlib.Path(__file__).resolve()
VISITS = {"events": 0, "visits": DAY}
TURNS = 10  # that rows with and without `forecast` take, so that a machine whose speed drifts treats them alike


def cases_of(data: pathlib.Path, name: str, context: int) -> list[dict[str, Any]]:
    """A log's histories in both layouts, as plain data that any release can read."""
    from common import shipped_config  # only this checkout runs these

    from jaxdomain.rows.visits import fit_visits

    events = shipped_config(data, name).events
    schema = jd.Schema(user=events.user, time=events.time, fields=events.fields)
    log = jd.read_events(events.path, schema)
    tokenizer = jd.DomainTokenizer.fit(log, schema)
    corpus = jd.prepare_clm_dataset(log, tokenizer, context).corpus
    cases = []
    for layout, visit in VISITS.items():
        anchoring = fit_visits(tokenizer.describe(jd.Anchoring(visit=visit)), corpus.histories, corpus.holdout, context)
        keys = anchoring.model_dump(exclude_defaults=True)  # a release may lack the newer ones
        cases.append({"layout": layout, "anchoring": keys, "histories": vars(corpus.histories)})
    return cases


def measure(case: dict[str, Any], context: int, num_rows: int) -> dict[str, Any]:
    histories, anchoring = Histories(**case["histories"]), jd.Anchoring(**case["anchoring"])
    ends = np.full(histories.num_users, histories.times.max())
    observed = Observed(Timeline(histories, anchoring, context), np.diff(histories.offsets), ends)

    def rows_for(*names: str) -> ObjectiveRows:
        return ObjectiveRows.pack(observed, {name: OBJECTIVES[name](anchoring) for name in names}, seed=0)

    def seconds_for(rows: ObjectiveRows, indices: np.ndarray) -> float:
        start = time.process_time()
        for index in indices:
            rows[index]
        return time.process_time() - start

    both = rows_for("next_event", "forecast"), rows_for("next_event")
    row_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(both[0][0]))
    indices = np.random.default_rng(0).integers(len(both[0]), size=(TURNS, len(both), num_rows // TURNS))
    seconds = np.sum([list(map(seconds_for, both, turn)) for turn in indices], axis=0)
    with_forecast, without = indices[:, 0].size / seconds
    return {
        "layout": case["layout"],
        "MB a row": round(row_bytes / 1e6, 2),
        "rows a second": round(with_forecast),
        "without forecast": round(without),
    }


def measure_in(checkout: pathlib.Path, cases: pathlib.Path, options: argparse.Namespace) -> list[dict[str, Any]]:
    """Runs this file on the stored cases, with the package of that checkout."""
    flags = f"--cases={cases}", f"--context={options.context}", f"--rows={options.rows}"
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    return json.loads(subprocess.check_output([sys.executable, HERE, options.data, *flags], env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("logs", nargs="*", default=["birmingham_cards", "complete_journey"])
    parser.add_argument("--release", type=pathlib.Path)
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--cases", type=pathlib.Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.cases is not None:
        cases = pickle.loads(options.cases.read_bytes())
        print(json.dumps([measure(case, options.context, options.rows) for case in cases]))
        return

    checkouts = {"now": HERE.parents[1]} | ({"release": options.release} if options.release else {})
    with tempfile.TemporaryDirectory() as folder:
        stored = pathlib.Path(folder) / "cases.pickle"
        for log in options.logs:
            stored.write_bytes(pickle.dumps(cases_of(options.data, log, options.context)))
            for name, checkout in checkouts.items():
                for figures in measure_in(checkout, stored, options):
                    print(json.dumps({"log": log, "code": name} | figures), flush=True)


if __name__ == "__main__":
    main()
