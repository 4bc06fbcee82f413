"""The two conversions: a model to a PyTorch export, and an export back to a saved model."""

import dataclasses
import functools
import logging
import tempfile

from etils import epath

from jaxdomain import storage
from jaxdomain.converting.agreement import check_agreement, describe_differences
from jaxdomain.converting.finding import find_model, read_model
from jaxdomain.errors import InputError
from jaxdomain.export import KIND as EXPORT_KIND
from jaxdomain.export import check_model_id, from_torch, read_export, to_torch, torch_problem, upload, write_export
from jaxdomain.ingest.overwrites import check_overwrites
from jaxdomain.saved import IMPORTED

logger = logging.getLogger(__name__)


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
        if self.differences:
            largest = max(self.differences.values())
            each = describe_differences(self.differences)
            lines.append(f"The largest difference between JAX and PyTorch is {largest:.1e} ({each}).")
        else:
            lines.append(f"Nothing was compared with JAX, because {self.torch_problem}")
        return "\n".join([*lines, f"Uploaded it to {self.url}."] if self.url else lines)


def export_to_torch(
    model: storage.PathLike, output: storage.PathLike, *, hub_model_id: str | None = None, hub_private: bool = True
) -> Conversion:
    """Writes a folder that stock transformers loads, and with which `load` scores in PyTorch.

    Where torch is installed, both frameworks run on sample inputs. Nothing is written if they differ by over 1e-4,
    beyond what the model makes of rounding.

    Args:
        model: A saved model or a checkpoint; a run's folder for its model; or `checkpoints/STAGE` for the newest step.
        output: A new or empty folder, or an earlier export, which is moved aside.
        hub_model_id: Also upload it to this repository on the Hugging Face Hub.
        hub_private: A vocabulary holds values from the data, so the repository is private unless this is false.
    """
    if hub_model_id is not None:
        check_model_id(hub_model_id)
    storage.check_destination(output, EXPORT_KIND)
    source = find_model(storage.as_path(model))
    check_overwrites([output], [source])
    saved = read_model(source)
    if (backbone := saved.config.transformer.backbone) is not None:
        raise InputError(
            f"{source} has the backbone {backbone}, which PyTorch does not know. Only ours can be exported."
        )
    problem = torch_problem()
    compare = None if problem else functools.partial(check_agreement, saved)
    differences = write_export(output, saved, to_torch(saved.params), compare)
    for dimension in saved.stored_dimensions():
        if dimension.frame.is_empty():
            logger.info("The export lacks the personal table %s, so scoring will ask for it.", dimension.title)
        else:
            logger.info("The export holds the keys and the used columns of %s.", dimension.title)
    if saved.config.transformer.anchoring is not None:
        logger.info(
            "Stock transformers loads only this model's layers, whose own logits predict nothing. See the model card."
        )
    url = None if hub_model_id is None else upload(output, hub_model_id, private=hub_private)
    return Conversion(source, storage.as_path(output), differences, problem, url)


def import_from_torch(export: storage.PathLike, output: storage.PathLike) -> Conversion:
    """Writes an export as a saved model again, if both frameworks give the same on sample inputs.

    Args:
        export: Its weights may have been trained further, and written by `save` or by `save_pretrained`.
        output: A new or empty folder.
    """
    source, folder = storage.as_path(export), storage.as_path(output)
    check_overwrites([folder], [source])
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists. Choose a new or empty folder as the output.")
    if problem := torch_problem():
        raise InputError(f"`import` checks the model in both frameworks, but {problem}")
    from jaxdomain.export.modules import JointFusionModel

    saved, tensors = read_export(source, is_trained=True)
    tensors = JointFusionModel.of(saved, tensors).tensors()
    params, statistics = saved.params | from_torch(tensors), saved.statistics | {IMPORTED: True}
    saved = dataclasses.replace(saved, params=params, statistics=statistics).without_metrics()
    with tempfile.TemporaryDirectory() as scratch:
        differences = write_export(f"{scratch}/export", saved, tensors, functools.partial(check_agreement, saved))
    saved.save(folder)
    if "objectives_forecast" in saved.params:
        logger.warning(
            "PyTorch does not train the head of `forecast`. If it has trained the rest, this model's forecasts are "
            "unreliable; its embeddings and its fine-tuning are not affected."
        )
    return Conversion(source, folder, differences, verb="Imported")
