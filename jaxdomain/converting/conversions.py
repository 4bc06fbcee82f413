"""The two conversions: a model to a PyTorch export, and an export back to a saved model."""

import dataclasses
import datetime
import functools
import logging
import tempfile

from etils import epath

from jaxdomain import storage
from jaxdomain.config.durations import SECOND
from jaxdomain.config.questions import QuestionList, question_folder
from jaxdomain.converting.agreement import ONNX, check_agreement, describe_differences
from jaxdomain.converting.finding import find_model, read_model
from jaxdomain.errors import InputError
from jaxdomain.export import KIND as EXPORT_KIND
from jaxdomain.export import (
    Differences,
    check_model_id,
    from_torch,
    is_stock_whole,
    read_export,
    rewritten_weights,
    to_torch,
    torch_problem,
    tracing_problem,
    upload,
    write_export,
)
from jaxdomain.ingest.names import listing
from jaxdomain.ingest.overwrites import check_overwrites
from jaxdomain.seen import ALWAYS
from jaxdomain.storage.runs import MODEL

logger = logging.getLogger(__name__)

_RUN_KIND = "export of a run with questions"


@dataclasses.dataclass(frozen=True)
class Conversion:
    """What `export_to_torch` or `import_from_torch` did."""

    source: epath.Path
    path: epath.Path
    differences: dict[str, float]
    """The frameworks' largest difference in each output, relative if that is large. Empty if none was compared."""
    torch_problem: str | None = None
    """Why the frameworks were not compared."""
    url: str | None = None
    verb: str = "Exported"

    def __str__(self) -> str:
        lines = [f"{self.verb} {self.source} to {self.path}."]
        in_onnx = {name.removeprefix(ONNX): x for name, x in self.differences.items() if name.startswith(ONNX)}
        in_torch = {name: x for name, x in self.differences.items() if not name.startswith(ONNX)}
        for runtime, differences in {"PyTorch": in_torch, "ONNX": in_onnx}.items():
            if differences:
                largest, each = max(differences.values()), describe_differences(differences)
                lines.append(f"The largest difference between JAX and {runtime} is {largest:.1e} ({each}).")
        if not self.differences:
            lines.append(f"Nothing was compared with JAX, because {self.torch_problem}")
        return "\n".join([*lines, f"Uploaded it to {self.url}."] if self.url else lines)


def export_to_torch(
    model: storage.PathLike,
    output: storage.PathLike,
    *,
    onnx: bool = False,
    hub_model_id: str | None = None,
    hub_private: bool = True,
) -> Conversion:
    """Writes a folder that stock transformers loads, and with which `load` scores in PyTorch.

    Where torch is installed, both frameworks run on sample inputs. Nothing is written if they differ by over 1e-4,
    beyond what the model makes of rounding.

    Args:
        model: A saved model or a checkpoint; a run's folder for its model; or `checkpoints/STAGE` for the newest step.
            Of a run with questions, every question's model is exported, and `load` opens them together.
        output: A new or empty folder, or an earlier export, which is moved aside.
        onnx: Also write ONNX graphs, which are checked in the same way. `load` then needs neither JAX nor PyTorch.
        hub_model_id: Also upload it to this repository on the Hugging Face Hub.
        hub_private: A vocabulary holds values from the data, so the repository is private unless this is false.
    """
    if hub_model_id is not None:
        check_model_id(hub_model_id)
    if onnx and (problem := tracing_problem()):
        raise InputError(f"ONNX graphs cannot be written, because {problem}")
    if listed := QuestionList.read(source := storage.as_path(model)):
        if hub_model_id is not None:
            one = question_folder(source, listed.names[0]) / MODEL
            raise InputError(f"A repository of the Hub holds one model, and {source} has several. Name one: {one}.")
        differences = _export_questions(source, listed, output, onnx)
    else:
        storage.check_destination(output, EXPORT_KIND)
        source = find_model(source)
        differences = _export_model(source, output, onnx)
    url = None if hub_model_id is None else upload(output, hub_model_id, private=hub_private)
    return Conversion(source, storage.as_path(output), differences, torch_problem(), url)


def _export_questions(run: epath.Path, listed: QuestionList, output: storage.PathLike, onnx: bool) -> Differences:
    """Writes an export for each answered question, where the run has its model. They appear together or not at all."""
    models = listed.models(run)
    if not models:
        raise InputError(f"No question of {run} has a model yet. Run its config to the end.")
    if lacking := [name for name in listed.names if name not in models]:
        logger.warning("These questions have no model, and are left out: %s.", listing(lacking))
    check_overwrites([output], list(models.values()))
    largest: Differences = {}
    with storage.write_folder(output, _RUN_KIND) as draft:
        folder = storage.as_path(draft)
        for name, model in models.items():
            found = _export_model(model, question_folder(folder, name) / MODEL, onnx)
            largest |= {each: max(difference, largest.get(each, 0)) for each, difference in found.items()}
        QuestionList(names=tuple(models)).write(folder)
    return largest


def _export_model(source: epath.Path, output: storage.PathLike, onnx: bool) -> Differences:
    check_overwrites([output], [source])
    saved = read_model(source)
    if (backbone := saved.config.transformer.backbone) is not None:
        raise InputError(
            f"{source} has the backbone {backbone}, which PyTorch does not know. Only ours can be exported."
        )
    tensors = to_torch(saved.params)
    graphs = {}
    if onnx:
        from jaxdomain.export.tracing import trace

        logger.info("Tracing the ONNX graphs of %s, which takes a minute or more.", source)
        graphs = trace(saved, tensors)
    compare = None if torch_problem() else functools.partial(check_agreement, saved, graphs)
    differences = write_export(output, saved, tensors, compare, graphs)
    for dimension in saved.stored_dimensions():
        if dimension.frame.is_empty():
            logger.info("The export lacks the personal table %s, so scoring will ask for it.", dimension.title)
        else:
            logger.info("The export holds the keys and the used columns of %s.", dimension.title)
    if not is_stock_whole(tensors):
        logger.info("Open the export with `jd.load`. transformers' AutoModel alone gets only the Transformer's layers.")
    return differences


def import_from_torch(
    export: storage.PathLike,
    output: storage.PathLike,
    *,
    seen_until: str | datetime.date | None = None,
    layers_only: bool = False,
) -> Conversion:
    """Writes an export as a saved model again, if both frameworks give the same on sample inputs.

    Args:
        export: Its weights may have been trained further, and written by `save` or by `save_pretrained`.
        output: A new or empty folder.
        seen_until: For weights whose training left no record: all that they saw lay before this ISO date or time.
        layers_only: Confirms that nothing was trained but the stock Transformer, which is all `save_pretrained` writes.
    """
    source = storage.as_path(export)
    folder = storage.as_path(output)
    check_overwrites([folder], [source])
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists. Choose a new or empty folder as the output.")
    if problem := torch_problem():
        raise InputError(f"`import` checks the model in both frameworks, but {problem}")
    from jaxdomain.export.modules import JointFusionModel

    saved, tensors, _ = read_export(source, is_trained=True)
    has_head = saved.config.head is not None
    rewritten, unchanged = rewritten_weights(source)
    if rewritten and unchanged and not layers_only:
        raise InputError(
            f"In {source}, {listing(rewritten)} was written again but {listing(unchanged)} was not, so any training of "
            "those weights is missing. If you trained `scorer.module`, write it with `scorer.save`. If you trained "
            "only the stock Transformer, add --layers-only (layers_only=True)."
        )
    may_have_been_trained = saved.seen.events.assumed == ALWAYS and "metrics" not in saved.statistics
    if rewritten or may_have_been_trained:
        saved = dataclasses.replace(saved, seen=saved.seen.assuming(ALWAYS, has_head))
    if seen_until is not None:
        saved = dataclasses.replace(saved, seen=saved.seen.assuming(_microseconds(seen_until) - 1, has_head))

    tensors = JointFusionModel.of(saved, tensors).tensors()
    saved = dataclasses.replace(saved, params=saved.params | from_torch(tensors)).without_metrics()
    if rewritten:
        saved = saved.without_forecast()
    with tempfile.TemporaryDirectory() as scratch:
        differences = write_export(f"{scratch}/export", saved, tensors, functools.partial(check_agreement, saved, {}))
    saved.save(folder)
    return Conversion(source, folder, differences, verb="Imported")


def _microseconds(moment: str | datetime.date) -> int:
    """Since 1970. A time without a zone is taken as it is, like those of a log."""
    try:
        time = datetime.datetime.fromisoformat(str(moment))
    except ValueError:
        raise InputError(f"'{moment}' is not a date. Write seen_until like 2024-01-31 or 2024-01-31T18:00.") from None
    return round(time.replace(tzinfo=time.tzinfo or datetime.UTC).timestamp() * SECOND)
