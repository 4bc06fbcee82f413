"""What a further question costs, on the card log: python benchmarks/questions.py DATA_DIR --output DIR

It runs the shipped question, and then adds another. With --alone, each also gets a run of its own, with `labels`.
"""

import argparse
import hashlib
import json
import os
import pathlib

import polars as pl
from common import command, save_config, shipped_config

import jaxdomain as jd
from jaxdomain.labels import read_examples
from jaxdomain.labels.run_split import RunSplit
from jaxdomain.workflows.inputs import RunTables

LARGE_PURCHASE = jd.LabelsConfig(
    horizon="28d",
    rule={"target": "any_event", "every": "28d", "active_within": "56d", "where": {"ORIGINAL GROSS AMT": {"min": 500}}},
)


def checksums(folder: pathlib.Path) -> dict[pathlib.Path, str]:
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.rglob("*") if path.is_file()}


def auc_of(folder: pathlib.Path) -> dict[str, object]:
    test = json.loads((folder / "metrics.json").read_bytes())["test"]
    return {"auc": test["auc"], "interval": test["auc_interval"], "trees": test["baseline"]["auc"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("--output", type=pathlib.Path, required=True, help="A new folder.")
    parser.add_argument("--alone", action="store_true")
    arguments = parser.parse_args()
    output = arguments.output.resolve()
    output.mkdir(parents=True)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(output / "compiled")  # the first question finds nothing compiled

    config = shipped_config(arguments.data.resolve(), "birmingham_cards")
    questions = {"unused": config.labels, "large": LARGE_PURCHASE}
    run = output / "shared"
    first = command("run", save_config(config.replace(labels=None, questions={"unused": config.labels}), run))
    before = checksums(run / "questions" / "unused") | checksums(run / "pretrained")
    second = command("run", save_config(config.replace(labels=None, questions=questions), run))
    figures = {
        "CPU seconds": {"first": first.cpu_seconds, "second": second.cpu_seconds},
        "the first is untouched": before == checksums(run / "questions" / "unused") | checksums(run / "pretrained"),
        "shared": {name: auc_of(run / "questions" / name) for name in questions},
    }
    print(json.dumps(figures), flush=True)

    if arguments.alone:
        command("run", save_config(config, output / "unused"))
        # The second is judged on the same users as in the shared run, and so takes its labels as a table.
        table = output / "large.parquet"
        _, log, given = RunTables.read(config)
        split = RunSplit.of(log, given.examples, config.labels)
        examples = read_examples(None, log, LARGE_PURCHASE, run_split=split)
        examples.keys.with_columns(label=examples.labels, split=pl.Series(examples.splits)).write_parquet(table)
        command("run", save_config(config.replace(labels=jd.LabelsConfig(path=str(table))), output / "large"))
        print(json.dumps({"alone": {name: auc_of(output / name) for name in questions}}))


if __name__ == "__main__":
    main()
