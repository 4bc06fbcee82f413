"""No command writes over one of its inputs, or where it would read its own output, however either is spelled."""

import os
import pathlib

import pytest

import jaxdomain as jd
from jaxdomain.cli import main
from jaxdomain.ingest.overwrites import check_overwrites, check_run_overwrites
from jaxdomain.workflows import demo

PART = "logs/2024/01/p.parquet"
REFUSAL = "would be one of the inputs"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in (PART, "other/q.parquet", "other/q.drift.json", "run/model/manifest.json", "a[1]/p.csv"):
        pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
        pathlib.Path(name).write_text(name)
    os.symlink(PART, "soft.parquet")
    os.symlink("logs/2024", "year")
    os.symlink("../other", "logs/linked")
    os.link(PART, "hard.parquet")


@pytest.mark.parametrize(
    ("source", "output"),
    [
        (PART, PART),
        ("logs/**/*.parquet", PART),
        ("logs/**/*.parquet", "logs/new.parquet"),
        ("logs/**/*.parquet", "logs/2025/01/new.parquet"),
        ("logs/**/*.parquet", "other/new.parquet"),
        ("logs/*/0[12]/?.parquet", "year/02/x.parquet"),
        ("logs", "year/new.csv"),
        ("logs", "other/q.parquet"),
        ("year", "logs/2024/new.csv"),
        (PART, "soft.parquet"),
        ("soft.parquet", PART),
        (PART, "hard.parquet"),
        ("logs", "hard.parquet"),
        (PART, f"other/../{PART}"),
        ("year/../2024/01/*", PART),
        ("~/logs/**", PART),
        (PART, f"~/{PART}"),
        ("a[1]", "a[1]/new.csv"),
        (PART, "logs/2024"),
        ("gs://bucket/logs/**/*.csv", "gs://bucket/logs/a/new.csv"),
        ("gs://bucket/logs", "gs://bucket/logs/new.csv"),
        ("gs://bucket/logs/p.csv", "gs://bucket/logs"),
    ],
)
def test_an_output_that_an_input_reaches_is_refused(source, output):
    with pytest.raises(jd.InputError, match=REFUSAL):
        check_overwrites([output], [source])


@pytest.mark.parametrize(
    ("source", "output"),
    [
        (PART, "logs/2024/01/scores.parquet"),
        ("logs/**/*.parquet", "logs/2024/scores.csv"),
        ("*.parquet", "logs/scores.parquet"),
        ("logs", "logs/_scores/new.parquet"),
        ("logs", "logs2/new.parquet"),
        ("*/q.parquet", "new"),
        ("gs://bucket/logs", "gs://bucket/scores.csv"),
        ("**/*.parquet", "gs://bucket/scores.parquet"),
        (".", "gs://bucket/scores.csv"),
        ("gs://bucket/logs", "."),
    ],
)
def test_an_output_beside_the_inputs_is_allowed(source, output):
    check_overwrites([output], [source])


@pytest.mark.parametrize(
    "command",
    [
        f"predict run/model --events logs/**/*.parquet --output {PART}",
        f"predict run/model --events other --examples {PART} --output soft.parquet",
        f"predict run/model --events other --features {PART} --output hard.parquet",
        "embed run/model --events other/q.drift.json --output other/q.csv",
        "embed run/model --events logs --output run/model/scores.csv",
        "export run --output run/model/torch",
        "run config.yaml --labels.path run/predictions.parquet",
        "run config.yaml --labels.path l.csv --labels.features run/log.jsonl",
        "run config.yaml --finetune.pretrained run/model",
        "prepare config.yaml --output year/run",
        "prepare config.yaml --events.path run/*.parquet",
        "prepare run/resolved.pretrain.yaml",
    ],
)
def test_a_command_refuses_before_it_writes(command, capsys, monkeypatch):
    monkeypatch.setattr("jaxdomain.cli.process.keep_freed_memory", lambda: None)
    for name in ("config.yaml", "run/resolved.pretrain.yaml"):
        pathlib.Path(name).write_text("{output: run, events: {path: logs, user: u, time: t, fields: {a: amount}}}")
    before = {path: path.is_file() and path.read_bytes() for path in pathlib.Path().rglob("*")}
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert REFUSAL in capsys.readouterr().err
    assert {path: path.is_file() and path.read_bytes() for path in pathlib.Path().rglob("*")} == before


def test_a_run_may_keep_its_data_in_its_output():
    check_run_overwrites(demo.set_up("demo"))
