import pathlib

import pytest

import jaxdomain as jd
from jaxdomain.workflows import demo

CONFIGS = pathlib.Path(__file__).parents[2] / "configs"
MINIMAL = "output: run\nevents: {path: e.csv, user: u, time: t, fields: {x: amount}}\n"


@pytest.fixture
def read(tmp_path):
    def read(text, overrides=None):
        (tmp_path / "config.yaml").write_bytes(text.encode())
        return jd.RunConfig.read(tmp_path / "config.yaml", overrides)

    return read


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs_parse(path):
    assert jd.RunConfig.read(path).output == f"runs/{path.stem}"


def test_the_shipped_demo_config_is_the_one_that_the_demo_runs():
    assert (CONFIGS / "demo.yaml").read_text() == demo.config_text("runs/demo")


def test_flags_win_over_the_file_and_the_file_over_the_preset(read):
    config = read(
        MINIMAL + "pretrain: {learning_rate: 3e-4, max_steps: 5}", {"pretrain": {"max_steps": 7}, "labels": {}}
    )
    sized = config.pretrain.sized("tiny", num_rows=10**6)
    assert (sized.learning_rate, sized.max_steps, sized.gradient_accumulation_steps) == (3e-4, 7, 1)
    assert config.labels is None


def test_names_stay_as_they_were_typed(read):
    config = read(
        "\ufeffoutput: 2024\r\nevents: {path: e, user: No, time: 007, fields: {on: amount, 1.10: text}}\r\nmodel:\r\n"
    )
    assert (config.output, config.events.user, config.events.time) == ("2024", "No", "007")
    assert list(config.events.fields) == ["on", "1.10"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "labels: {path: y.csv, purge: true}", r"labels\.purge: this key is no longer needed"),
        (
            "{output: o, events: {user: u, time: t, path: p, fields: {a: {type: number, pre: b}}}}",
            r"events\.fields\.a\.pre: unknown key\. Did you mean per\?",
        ),
        (MINIMAL + "pretrain: {max_step: 3}", r"pretrain\.max_step: unknown key\. Did you mean max_steps\?"),
        (MINIMAL + "finetune: {head: {zzz: 1}}", r"finetune\.head\.zzz: unknown key\. Use: num_members"),
        (MINIMAL + "model: {preset: huge}", r"model\.preset: .*'tiny'.*huge"),
        (MINIMAL + "model: {num_heads: 5}", "multiple of twice num_heads"),
        (MINIMAL + "output: other", "'output' is repeated"),
        (MINIMAL.replace("amount", "money"), r"events\.fields\.x\.type: .*'amount'"),
        (MINIMAL.replace("user: u, ", ""), r"events\.user: this key is missing"),
        ("output: [", "not a valid YAML"),
        ("output: !!python/object/apply:os.getcwd []", "not a valid YAML"),
        ("", "should hold keys"),
        ("#" * 1_000_001, "over the limit"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_mistake_is_named(read, text, message):
    with pytest.raises(jd.InputError, match=message):
        read(text)
