"""The commands that train nothing, and mistakes that are refused before anything compiles."""

import subprocess
import sys

import polars as pl
import pytest
import yaml

import jaxdomain as jd
from jaxdomain import training
from jaxdomain.cli.main import COMMANDS
from jaxdomain.config.model import ModelConfig
from jaxdomain.drafting import config_text
from jaxdomain.workflows import demo
from jaxdomain.workflows.inputs import RunTables
from tests.synthetic import make_events, make_labels, write_run

EVENTS, LABELS = make_events(), make_labels()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(cli, command):
    assert f"jaxdomain {command}" in cli(command, "--help").out


def test_memory_is_set_up_before_any_library_starts_its_threads():
    code = """
import sys
from jaxdomain.cli import main, process
process.keep_freed_memory = lambda: print(sorted({"jax", "polars"} & set(sys.modules)))
main(["run", "missing.yaml"])
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_help_imports_nothing_heavy():
    code = "import sys, jaxdomain.cli.commands; print(sorted({'jax', 'numpy', 'polars', 'torch'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


@pytest.mark.parametrize(
    ("name", "table", "words"),
    [
        ("events", EVENTS.drop("amount"), ["events.parquet", "'amount'", "events.fields"]),
        ("events", EVENTS.clear(), ["events.parquet", "no events"]),
        ("labels", LABELS.drop("label"), ["labels.parquet", "'label'"]),
        ("labels", LABELS.with_columns(label=pl.when(pl.col("age") > 30).then("label")), ["labels.parquet", "label"]),
        ("labels", LABELS.with_columns(label=1), ["labels.parquet", "one class"]),
        ("labels", LABELS.with_columns(pl.col("card") + "x"), ["labels.parquet", "matches any event"]),
        (
            "features",
            pl.concat([LABELS, LABELS[0]]).select("card", "cutoff", x=1),
            ["features.parquet", "more than one row", "u0000"],
        ),
    ],
    ids=["column", "empty", "no label column", "missing label", "one class", "ids", "repeated"],
)
def test_bad_input_is_refused_before_training(cli, tmp_path, monkeypatch, name, table, words):
    monkeypatch.setattr(training, "train", None)
    config = write_run(tmp_path)
    table.write_parquet(tmp_path / f"{name}.parquet")
    flags = ["--labels.features", tmp_path / "features.parquet"] if name == "features" else []
    message = cli("run", config, *flags, status=2).err
    assert all(word in message for word in words), message
    assert not (tmp_path / "run" / "tokens").exists()


@pytest.mark.parametrize(("min_users", "is_named"), [(3, True), (6, False)])
def test_a_rare_category_is_named_in_neither_tokens_nor_features(tmp_path, min_users, is_named):
    config = jd.RunConfig.read(write_run(tmp_path, tokenizer={"min_users": min_users}, finetune={"summaries": True}))
    few = pl.col("card").is_in(["u0000", "u0001", "u0002", "u0005"])
    events = EVENTS.with_columns(kind=pl.when(few).then(pl.lit("clinic")).otherwise("kind"))
    events.write_parquet(tmp_path / "events.parquet")
    jd.run(config, "prepare")
    tokenizer = jd.DomainTokenizer.load(tmp_path / "run/tokens")
    (features,) = (path.read_text() for path in tmp_path.glob("run/prepared/*/fitted.json"))
    assert ("clinic" in tokenizer.to_json(), "clinic" in features) == (is_named, is_named)


def test_other_mistakes_exit_with_2(cli, tmp_path):
    config = write_run(tmp_path)
    LABELS.filter(pl.col("split") != "valid").write_parquet(no_valid := tmp_path / "no_valid.parquet")
    assert "no command 'train'" in cli("train", status=2).err
    assert "no config file" in cli("run", tmp_path / "none.yaml", status=2).err
    assert "pretrain.max_steps" in cli("run", config, "--pretrain.max-steps", 0, status=2).err
    assert "no valid examples" in cli("run", config, "--labels.path", no_valid, "--labels.valid-share", 0, status=2).err
    assert "needs a tpu" in cli("run", config, "--model.attention", "splash", status=2).err
    for events in ("logs", "logs/*.csv"):
        assert "one of the inputs" in cli("embed", "m", "--events", events, "--output", "logs/e.csv", status=2).err
    assert "v5e:2x4" in cli("plan", config, "--topology", "a100", status=2).err
    absent = cli("embed", tmp_path / "none", "--events", "e", "--output", tmp_path / "o.csv", status=2)
    assert "does not exist" in absent.err
    assert "one of the inputs" in cli("embed", "m", "--events", "e.csv", "--output", "./e.csv", status=2).err


def test_tokenize_prints_the_same_for_every_file_format(cli, tmp_path):
    config = write_run(tmp_path)
    EVENTS.write_csv(tmp_path / "events.csv", separator=";", decimal_comma=True, datetime_format="%d/%m/%Y")
    EVENTS.write_ndjson(tmp_path / "events.jsonl")
    printed = [
        cli("tokenize", config, "--events.path", tmp_path / f"events.{kind}").out
        for kind in ("parquet", "csv", "jsonl")
    ]
    assert printed[0] == printed[1] == printed[2]
    assert 'user "u0000"' in printed[0] and "[BOS] [@gap:first]" in printed[0]
    assert not (tmp_path / "run").exists()


def test_init_writes_a_config_that_reads_the_log_with_no_editing(cli, tmp_path):
    awkward = 'no: "#1", [x]'
    events = make_events(300).with_row_index("row").with_columns(constant=pl.lit("same")).rename({"kind": awkward})
    events.write_csv(tmp_path / "log.csv", separator=";", decimal_comma=True, datetime_format="%d/%m/%Y")
    make_labels(300).write_csv(tmp_path / "labels.csv", datetime_format="%d/%m/%Y")
    text = cli("init", tmp_path / "log.csv", "--labels", tmp_path / "labels.csv", "--output", tmp_path / "run").out
    (tmp_path / "config.yaml").write_text(text)
    config = jd.RunConfig.read(tmp_path / "config.yaml")
    assert (config.events.user, config.events.time, config.events.decimal) == ("card", "date", ",")
    assert config.events.time_format == config.labels.time_format == "day-first"
    assert config.events.fields["size"].per == awkward
    assert "# row is left out" in text and "# constant is left out" in text
    assert (config.labels.task, config.labels.use_features) == ("binary", ("age", "region"))
    assert (config.model.preset, config.model.context) == ("tiny", 32)
    assert f"{len(events):,} events of 300 users" in cli("prepare", tmp_path / "config.yaml").err


def test_counts_made_by_a_rule_are_a_total(tmp_path):
    labels = {"path": None, "rule": {"target": "count", "cutoffs": ["2024-02-01"]}, "horizon": "7d"}
    assert RunTables.read(jd.RunConfig.read(write_run(tmp_path, labels=labels))).labelled.target.task == "total"


def test_the_demos_label_depends_on_the_order_of_events_and_on_the_feature(tmp_path):
    config = demo.set_up(str(tmp_path))
    assert yaml.safe_load((tmp_path / "data" / "config.yaml").read_text())["events"]["path"] == config.events.path
    events, labels = pl.read_parquet(config.events.path), pl.read_parquet(config.labels.path)
    first = events.filter(pl.col("kind").is_in(["cash", "betting"])).group_by("card").agg(pl.col("kind").first())
    rates = labels.join(first, on="card").group_by("kind", high=pl.col("utilisation") > 0.5).agg(pl.mean("label"))
    rate = {(kind, high): value for kind, high, value in rates.rows()}
    assert rate["cash", False] + 0.1 < rate["cash", True] < rate["betting", False] < rate["betting", True] - 0.1


def test_init_proposes_wide_heads_for_a_large_log_on_an_accelerator():
    shape = ModelConfig(preset=config_text.choose_preset(10**8, "tpu")).to_transformer(1)
    assert shape.hidden_size // shape.num_heads == 128
    assert config_text.choose_preset(10**8, "cpu") == config_text.choose_preset(1000, "tpu") == "tiny"


def test_a_warning_is_given_once(cli, tmp_path):
    EVENTS.write_parquet(tmp_path / "events.parquet")
    (tmp_path / "notes.md").write_text("Exported on Monday.")
    assert cli("init", tmp_path).err.count("Passed over files that are not tables") == 1
