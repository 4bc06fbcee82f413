"""The pages of the reference that are written from the code. `python -m tests.reference` rewrites them."""

import inspect
import json
import pathlib
import pkgutil
import re
import textwrap
import typing

import jaxdomain as jd
from jaxdomain.cli.commands import FUNCTIONS
from jaxdomain.cli.main import COMMANDS
from jaxdomain.config.mistakes import section_of
from jaxdomain.config.tables import Join

ROOT = pathlib.Path(__file__).parents[1]
FOLDER = ROOT / "docs" / "reference"
NOTICE = "<!-- `python -m tests.reference` writes this page from the code. Edit the docstrings, not the page. -->"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def in_one_line(text):
    return " ".join(text.split())


def as_code(names):
    return ", ".join(f"`{name}`" for name in names)


def parts_of(docstring):
    """The text of a docstring by its headings, such as `Args`. The text before the first is under None."""
    first, *rest = re.split(r"^(Args|Attributes|Returns|Example):\n", inspect.cleandoc(docstring), flags=re.MULTILINE)
    headings, bodies = rest[::2], rest[1::2]
    return {None: first.strip()} | {
        key: textwrap.dedent(body).strip() for key, body in zip(headings, bodies, strict=True)
    }


def entries_of(text):
    """The meaning of each name that is listed under `Args` or `Attributes`."""
    entries = re.findall(r"^(\w+): (.*(?:\n +.*)*)", text, re.MULTILINE)
    return {name: in_one_line(meaning) for name, meaning in entries}


def choices_of(annotation):
    """A sentence that lists the values of a Literal, even one that may be None. It is empty for other types."""
    if type(None) in typing.get_args(annotation):
        annotation = typing.get_args(annotation)[0]
    if typing.get_origin(annotation) is not typing.Literal:
        return ""
    return f" One of {as_code(typing.get_args(annotation))}."


# Config keys

CONFIG_INTRODUCTION = """\
# Config keys

A config is a YAML file. It needs only `output`, and the `path`, `user`, `time` and `fields` of `events`.
An unknown key is refused.

```yaml
output: runs/cards              # paths are relative to the working directory, or gs://
events:
  path: events.parquet
  user: card
  time: date
  fields:
    amount: amount              # or number, category, text, vector
    unit: category
    reading: {type: number, per: unit}
labels: {path: labels.parquet}  # without it, a run only pre-trains
```

A flag overrides the file, as in `--pretrain.max-steps 10`. The file overrides what a
[preset](model.md#the-transformer) brings, and a preset overrides the defaults below."""

SHARES_KEYS_WITH = {"events.join": "events", "labels": "events", "finetune": "pretrain"}


def sections(record=jd.RunConfig, path=""):
    """Each section's dotted name, and its keys that hold a value."""
    fields = {name: field for name, field in record.model_fields.items() if name != "output_dir"}
    yield path, {name: field for name, field in fields.items() if not section_of(field.annotation)}
    if path == "events":
        yield from sections(Join, "events.join")
    for name, field in fields.items():
        if section := section_of(field.annotation):
            yield from sections(section, f"{path}.{name}".lstrip("."))


def key_row(name, field):
    default = "needed" if field.is_required() else f"`{json.dumps(field.get_default(call_default_factory=True))}`"
    return [f"`{name}`", default, in_one_line(field.description) + choices_of(field.annotation)]


def config_page():
    paragraphs = [CONFIG_INTRODUCTION]
    rows = {path: {name: key_row(name, field) for name, field in keys.items()} for path, keys in sections()}
    for path, own in rows.items():
        paragraphs.append(f"## {path or 'At the top'}")
        other = SHARES_KEYS_WITH.get(path)
        shared = [name for name, row in own.items() if other and rows[other].get(name) == row]
        if shared:
            paragraphs.append(f"It also takes these keys of `{other}`: {as_code(shared)}.")
        paragraphs.append(table(["Key", "Default", "Meaning"], [own[name] for name in own if name not in shared]))
    return paragraphs


# Commands

COMMANDS_INTRODUCTION = """\
# Commands

`--help` prints the same for each command. [Runs](runs.md#flags-and-exit-status) says how flags are spelled,
and what an exit status means."""

GROUPS_OF_FLAGS = {
    "keys": "Any [config key](config.md) may be given as a flag, such as `--pretrain.max-steps 10`.",
    "parsing": "The [keys for reading a log](config.md#events) may be given as flags, such as `--encoding cp1252`.",
    "distributed": "The flags of [`distributed`](config.md#distributed) divide the work among several hosts.",
}


def describe_command(name, function):
    meanings = entries_of(parts_of(function.__doc__ or "").get("Args", ""))
    usage, rows, notes = [f"jaxdomain {name}"], [], []
    for key, parameter in inspect.signature(function).parameters.items():
        if key in GROUPS_OF_FLAGS:
            notes.append(GROUPS_OF_FLAGS[key])
            continue
        option = getattr(parameter.annotation, "__metadata__", [None])[-1]  # of `tyro.conf.arg`
        meaning = meanings[key] if option is None else option.help
        is_positional = parameter.kind is parameter.POSITIONAL_ONLY
        spelling = key.upper() if is_positional else f"--{key.replace('_', '-')}"
        if is_positional:
            usage.append(spelling)
        elif parameter.default is parameter.empty and key not in ("accept", "question"):  # those two may be left out
            usage.append(f"{spelling} {key.upper()}")
        elif parameter.default not in (parameter.empty, None, False, ()):
            meaning += f" The default is `{parameter.default}`."
        rows.append([f"`{spelling}`", meaning + choices_of(parameter.annotation)])
    return [
        f"## {name}",
        COMMANDS[name],
        f"```sh\n{' '.join(usage)}\n```",
        table(["Argument", "Meaning"], rows),
        *notes,
    ]


def commands_page():
    overview = table(["Command", "What it does"], [[f"[`{name}`](#{name})", COMMANDS[name]] for name in COMMANDS])
    described = [paragraph for name in COMMANDS for paragraph in describe_command(name, FUNCTIONS[name])]
    return [COMMANDS_INTRODUCTION, overview, *described]


# Python names

PYTHON_INTRODUCTION = """\
# Python names

After `import jaxdomain as jd`, each name below is an attribute of `jd`, unless a module is given.
`help` prints the same text."""

TOPICS = {
    "Runs": "run RunConfig RunConfig.read compare backtest",
    "Scoring": """
        load Scorer Scorer.predict Scorer.score Scorer.score_one Scorer.embed Scorer.surprise Scorer.forecast
        Scorer.recommend Scorer.save Questions Questions.only
    """,
    "Exports": """
        export_to_torch import_from_torch scoring.torch_scorer:TorchScorer scoring.torch_scorer:TorchScorer.dataset
        scoring.torch_scorer:TorchScorer.pretraining_dataset scoring.torch_scorer:TorchScorer.save
    """,
    "The steps of a run": """
        Schema read_events read_examples DomainTokenizer DomainTokenizer.fit DomainTokenizer.encode
        DomainTokenizer.decode prepare_clm_dataset pretrain_domain_model prepare_finetune_dataset finetune_domain_model
    """,
    "Your own loop": """
        pretraining finetuning Stage Stage.optimizer Stage.batches Stage.save create_state train_step eval_step
        compute_gradients apply_gradients make_optimizer causal_lm_loss label_loss Tokens Features PretrainBatch
        FinetuneBatch
    """,
    "Your own model": """
        fine_tune evaluate losses save_params load_params training:train training:Evaluation training:Adaptation
        training:Job training:map_rows TrainingClient Datum
    """,
    "Models": """
        DomainTransformerConfig DomainTransformerConfig.from_preset Anchoring DomainTransformerForCausalLM
        JointFusionModel PLR DCNv2 CrossLayer Objective
    """,
    "Configs": "Parsing LabelsConfig TokenizerConfig TrainConfig PretrainConfig FinetuneConfig HeadConfig",
    "Errors": "InputError RunError Interrupted",
}
SECTION_OF_KEYS = {
    "RunConfig": "at-the-top",
    "Parsing": "events",
    "LabelsConfig": "labels",
    "TokenizerConfig": "tokenizer",
    "TrainConfig": "pretrain",
    "PretrainConfig": "pretrain",
    "FinetuneConfig": "finetune",
    "HeadConfig": "finetunehead",
}
PLAIN_TYPES = (str, bool, int, float, tuple, dict, type(None))


def signature_of(function):
    """The parameters without their types. A default is shown if it is plain, since another may print as an address."""
    shown = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        is_plain = default is parameter.empty or type(default) in PLAIN_TYPES
        if parameter.name != "self":
            shown.append(parameter.replace(annotation=parameter.empty, default=default if is_plain else ...))
    return str(inspect.Signature(shown)).replace("Ellipsis", "...")


def attributes_of(cls):
    """The meaning of each attribute that has a docstring of its own."""
    found = re.findall(r'^    (\w+): .*\n    """((?s:.*?))"""', inspect.getsource(cls), re.MULTILINE)
    return {name: in_one_line(meaning) for name, meaning in found}


def describe_name(entry):
    module, _, name = entry.rpartition(":")
    value = pkgutil.resolve_name(f"jaxdomain.{module}".rstrip(".") + f":{name}")
    paragraphs = [f"### `{name}`"]
    if module and "." not in name:
        paragraphs.append(f"In `jaxdomain.{module}`.")
    if inspect.isroutine(value) or value is jd.TrainingClient:
        signature = textwrap.fill(name + signature_of(value), 100, subsequent_indent="    ", break_long_words=False)
        paragraphs.append(f"```text\n{signature}\n```")

    for heading, text in parts_of(value.__doc__).items():
        if heading in ("Args", "Attributes"):
            paragraphs.append(
                table(["Name", "Meaning"], [[f"`{key}`", text] for key, text in entries_of(text).items()])
            )
        else:
            text = re.sub(r"^>>> (?s:.*)", lambda example: f"```pycon\n{example[0]}\n```", text, flags=re.MULTILINE)
            paragraphs.append(f"**Returns:** {text}" if heading == "Returns" else text)

    if name in SECTION_OF_KEYS:
        paragraphs.append(f"[Config keys](config.md#{SECTION_OF_KEYS[name]}) describes its keys.")
    elif inspect.isclass(value) and value is not jd.Anchoring and (attributes := attributes_of(value)):
        paragraphs.append(table(["Name", "Meaning"], [[f"`{key}`", text] for key, text in attributes.items()]))
    return paragraphs


def python_page():
    paragraphs = [PYTHON_INTRODUCTION]
    for topic, entries in TOPICS.items():
        paragraphs.append(f"## {topic}")
        for entry in entries.split():
            paragraphs += describe_name(entry)
    return paragraphs


PAGES = {"config.md": config_page, "commands.md": commands_page, "python.md": python_page}


def text_of(name):
    return "\n\n".join([NOTICE, *PAGES[name]()]) + "\n"


if __name__ == "__main__":
    for name in PAGES:
        (FOLDER / name).write_text(text_of(name), encoding="utf-8")
