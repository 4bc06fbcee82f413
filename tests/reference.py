"""What is written down from the code: `python -m tests.reference` rewrites docs/config.md."""

import json
import pathlib
import typing

import jaxdomain as jd
from jaxdomain.config.mistakes import section_of

ROOT = pathlib.Path(__file__).parents[1]

INTRODUCTION = """\
# Config keys

Only `output` and the `path`, `user`, `time` and `fields` of `events` are needed, or [`tables`](tables.md) instead.
`init_from` [continues an earlier run](refresh.md), and [`questions`](questions.md) takes several `labels` by name.
An unknown key is refused. A flag overrides the file, as in
`--pretrain.max-steps 10`, and the file overrides what a [preset](model.md) brings.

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
"""


def sections(record=jd.RunConfig, path=""):
    """Each section's dotted name, and its keys that hold a value."""
    fields = {name: field for name, field in record.model_fields.items() if name != "output_dir"}
    yield path, {name: field for name, field in fields.items() if not section_of(field.annotation)}
    for name, field in fields.items():
        if section := section_of(field.annotation):
            yield from sections(section, f"{path}.{name}".lstrip("."))


def config_page():
    lines, pretrain = [INTRODUCTION], dict(sections())["pretrain"]
    for path, keys in list(sections())[1:]:
        lines.append(f"## {path}\n")
        if path == "finetune":
            shared = [
                name for name, field in keys.items() if name in pretrain and field.default == pretrain[name].default
            ]
            lines.append("It also takes these keys of `pretrain`: " + ", ".join(f"`{name}`" for name in shared) + ".\n")
            keys = {name: field for name, field in keys.items() if name not in shared}
        lines += ["| Key | Default | Meaning |", "|---|---|---|"]
        for name, field in keys.items():
            default = (
                "needed" if field.is_required() else f"`{json.dumps(field.get_default(call_default_factory=True))}`"
            )
            options = typing.get_args(field.annotation) if typing.get_origin(field.annotation) is typing.Literal else ()
            choices = f" One of {', '.join(f'`{option}`' for option in options)}." if options else ""
            lines.append(f"| `{name}` | {default} | {' '.join(field.description.split())}{choices} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    (ROOT / "docs" / "config.md").write_text(config_page(), encoding="utf-8")
