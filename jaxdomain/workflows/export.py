"""`jaxdomain export` and `import`: from a saved model or a checkpoint to PyTorch, and back."""

import contextlib
import dataclasses
import functools
import logging
import pathlib
import tempfile

import numpy as np
import yaml
from etils import epath

from jaxdomain import storage
from jaxdomain.errors import InputError, RunError
from jaxdomain.export import (
    Differences,
    Sample,
    check_destination,
    check_model_id,
    from_torch,
    read_export,
    to_torch,
    torch_problem,
    upload,
    write_export,
)
from jaxdomain.saved import IMPORTED, KIND, Params, SavedModel, flatten, unflatten, weights_digest
from jaxdomain.workflows.overwrites import check_overwrites
from jaxdomain.workflows.results import BASE_FILE, MODEL, PRETRAINED

logger = logging.getLogger(__name__)

TOLERANCE = 1e-4


@dataclasses.dataclass(frozen=True)
class Exported:
    """What `export_to_torch` or `import_from_torch` did."""

    source: epath.Path
    path: epath.Path
    differences: dict[str, float]
    """The frameworks' largest difference in each output, relative if that is large. Empty if none was compared."""
    torch_problem: str | None = None
    """Why they were not."""
    url: str | None = None
    verb: str = "Exported"

    def __str__(self) -> str:
        lines = [f"{self.verb} {self.source} to {self.path}."]
        if self.differences:
            largest, each = max(self.differences.values()), _listed(self.differences)
            lines.append(f"The largest difference between JAX and PyTorch is {largest:.1e} ({each}).")
        else:
            lines.append(f"Nothing was compared with JAX, because {self.torch_problem}")
        return "\n".join([*lines, f"Uploaded it to {self.url}."] if self.url else lines)


def export_to_torch(
    model: storage.PathLike, output: storage.PathLike, *, hub_model_id: str | None = None, hub_private: bool = True
) -> Exported:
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
    check_destination(output)
    source = _find(storage.as_path(model))
    check_overwrites([output], [source])
    is_saved = storage.read_manifest(source, KIND, "checkpoint")["kind"] == KIND
    saved = SavedModel.load(source) if is_saved else _read_checkpoint(source)
    if (backbone := saved.config.transformer.backbone) is not None:
        raise InputError(
            f"{source} has the backbone {backbone}, which PyTorch does not know. Only ours can be exported."
        )
    problem = torch_problem()
    compare = None if problem else functools.partial(_compare, saved)
    differences = write_export(output, saved, to_torch(saved.params), compare)
    if joins := saved.config.parsing.joins:
        logger.info("The export holds the keys and the used columns of %s.", ", ".join(join.title for join in joins))
    if saved.config.transformer.anchoring is not None:
        logger.info(
            "Stock transformers loads only this model's layers, whose own logits predict nothing. See the model card."
        )
    url = None if hub_model_id is None else upload(output, hub_model_id, private=hub_private)
    return Exported(source, storage.as_path(output), differences, problem, url)


def import_from_torch(export: storage.PathLike, output: storage.PathLike) -> Exported:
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
        differences = write_export(f"{scratch}/export", saved, tensors, functools.partial(_compare, saved))
    saved.save(folder)
    if "objectives_forecast" in saved.params:
        logger.warning(
            "PyTorch does not train the head of `forecast`. If it has trained the rest, this model's forecasts are "
            "unreliable; its embeddings and its fine-tuning are not affected."
        )
    return Exported(source, folder, differences, verb="Imported")


def _find(path: epath.Path) -> epath.Path:
    """The sealed folder that a path stands for."""
    if not path.is_dir() or (path / storage.MANIFEST).exists():
        return path
    from jaxdomain.training.checkpoints import list_checkpoints

    if found := [path / name for name in (PRETRAINED, MODEL) if (path / name).is_dir()] or list_checkpoints(path):
        return found[-1]
    for stage in ("finetune", "head", "pretrain"):
        if steps := list_checkpoints(path / "checkpoints" / stage) or list_checkpoints(path / stage):
            raise InputError(f"{path} holds no finished model. Name one of its checkpoints, such as {steps[-1]}.")
    return path


def _read_checkpoint(path: epath.Path) -> SavedModel:
    from jaxdomain.models.lora import merge_adapters
    from jaxdomain.training.checkpoints import read_checkpoint, read_progress

    params, files = read_checkpoint(path)
    if "model.json" not in files:
        raise InputError(f"{path} is a checkpoint of a model of your own. Only jaxdomain's own models can be exported.")
    if "transformer" not in params:
        params["transformer"] = _find_base(path, files[BASE_FILE].decode())
    if "adapters" in params:
        params["transformer"] = merge_adapters(params["transformer"], params.pop("adapters"))
    saved, progress = SavedModel.from_files(files, params), read_progress(path)
    return saved.trained(params, [{"step": progress.step}, *progress.history], progress.step)


def _find_base(checkpoint: epath.Path, digest: str) -> Params:
    """The frozen Transformer that a checkpoint's head or adapters were trained on."""
    run = checkpoint.parent.parent.parent
    places = [run / PRETRAINED, *storage.starting_with(run, f"{PRETRAINED}.old-"), run / MODEL]
    with contextlib.suppress(OSError, yaml.YAMLError, KeyError, TypeError):  # a hint, which only `jaxdomain run` leaves
        if named := yaml.safe_load((run / "resolved.finetune.yaml").read_bytes())["finetune"]["pretrained"]:
            places.insert(0, storage.as_path(named))
    reasons = []
    for place in places:
        try:
            transformer = SavedModel.load(place).params["transformer"]
        except InputError as error:
            reasons.append(str(error))
            continue
        if weights_digest(transformer) == digest:
            return transformer
        reasons.append(f"{place} has other weights.")
    raise InputError(
        f"{checkpoint} does not hold the frozen Transformer that it was trained on, which was not found. "
        f"{' '.join(reasons)} Copy the pre-trained model to {run / PRETRAINED}, or export the finished model."
    )


def _compare(saved: SavedModel, folder: pathlib.Path) -> Differences:
    from jaxdomain.export.backend import run_sample

    sample = Sample.of(saved)
    expected = _run_in_jax(saved, sample)
    differences = _differences(expected, run_sample(folder, saved, sample))
    if all(difference <= TOLERANCE for difference in differences.values()):  # a NaN fails too
        return differences
    # A deep model can amplify rounding a thousandfold. Flipping each weight's last bit shows how much this one does.
    flipped = {name: (x.view(np.int32) ^ 1).view(x.dtype) for name, x in flatten(saved.params).items()}
    rounding = _differences(expected, _run_in_jax(dataclasses.replace(saved, params=unflatten(flipped)), sample))
    if all(differences[name] <= min(10 * rounding[name], 100 * TOLERANCE) + TOLERANCE for name in differences):
        return differences
    raise RunError(
        f"JAX and PyTorch differ by more than {TOLERANCE:.0e} ({_listed(differences)}), and by more than rounding "
        "explains, so nothing was written."
    )


def _differences(expected: dict[str, np.ndarray], found: dict[str, np.ndarray]) -> Differences:
    """The largest in each output. Rounding grows with the numbers, so large ones are compared relatively."""
    units = {name: np.abs(each).clip(max(np.quantile(np.abs(each), 0.9), 1)) for name, each in expected.items()}
    return {name: float(np.max(np.abs(expected[name] - found[name]) / units[name])) for name in found}


def _run_in_jax(saved: SavedModel, sample: Sample) -> dict[str, np.ndarray]:
    import jax

    from jaxdomain.models import DomainTransformerForCausalLM
    from jaxdomain.scoring.jax_backend import JaxBackend

    device = jax.local_devices()[0]
    with contextlib.suppress(RuntimeError):  # an accelerator rounds otherwise, but JAX_PLATFORMS may rule the CPU out
        device = jax.local_devices(backend="cpu")[0]
    shape, params = saved.config.transformer.replace(attention="xla"), jax.device_get(saved.params)
    backend = JaxBackend(JaxBackend.of(saved).model.clone(config=shape), params, [device])
    outputs = {"embeddings": backend.embed(sample.rows)}
    if sample.features is not None:
        outputs["head outputs"] = backend.head(outputs["embeddings"], sample.features)
    with jax.default_device(device), jax.default_matmul_precision("highest"):
        logits = jax.jit(DomainTransformerForCausalLM(shape).apply)({"params": params}, *sample.tokens)
    return outputs | {"logits": np.asarray(logits)[sample.tokens.segment_ids > 0]}


def _listed(differences: Differences) -> str:
    return ", ".join(f"{name} {difference:.1e}" for name, difference in differences.items())
