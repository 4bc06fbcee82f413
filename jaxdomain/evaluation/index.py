"""index.html: one page that lists a run's questions with their verdicts, and links to their reports."""

import json
from typing import Any

from etils import epath

from jaxdomain import storage
from jaxdomain.config.questions import QuestionList, question_folder
from jaxdomain.evaluation.report import templates
from jaxdomain.storage.runs import INDEX, METRICS, QUESTIONS, REPORT


def write_index(run: epath.Path, listed: QuestionList) -> None:
    """Writes the page from the metrics.json of each question that has been evaluated."""
    questions = [
        {"name": name, "failure": listed.failures.get(name), "metrics": _metrics_of(run, name)} for name in listed.names
    ]
    template = templates().get_template("index.html")
    page = template.render(title=run.name, questions=questions, folder=QUESTIONS, report=REPORT)
    with storage.write_file(run / INDEX) as file:
        file.write_text(page, encoding="utf-8")


def _metrics_of(run: epath.Path, name: str) -> dict[str, Any] | None:
    try:
        return json.loads((question_folder(run, name) / METRICS).read_bytes())
    except (FileNotFoundError, ValueError):  # a damaged file is made again when its question's turn comes
        return None
