import pytest
import tyro

from jaxdomain.cli.arguments import RunFlags
from jaxdomain.cli.flags import as_switches

SPELLINGS = [
    *((flag, True) for flag in ("--{}{}", "--{}{} True", "--{}{} true", "--{}{}=true")),
    *((flag, False) for flag in ("--{}no-{}", "--{}{} False", "--{}{} false", "--{}{}=False")),
]


def parse(line):
    def command(config: str, /, keys: RunFlags, hub_private: bool = True, user: str = ""):
        return keys | {"config": config, "hub_private": hub_private, "user": user}

    return tyro.cli(command, args=as_switches(command, line.split()))


@pytest.mark.parametrize(("spelling", "value"), SPELLINGS)
def test_a_boolean_takes_every_spelling(spelling, value):
    parsed = parse(f"{spelling.format('distributed.', 'enabled')} c.yaml {spelling.format('', 'hub-private')}")
    assert (parsed["distributed"], parsed["hub_private"], parsed["config"]) == ({"enabled": value}, value, "c.yaml")


def test_underscores_are_hyphens():
    assert parse("c.yaml --finetune.share_rows False")["finetune"]["share_rows"] is False


def test_a_text_flag_keeps_the_word_true():
    assert parse("c.yaml --user True")["user"] == "True"


def test_another_value_is_refused(cli):
    assert "maybe" in cli("run", "c.yaml", "--finetune.summaries", "maybe", status=2).err
