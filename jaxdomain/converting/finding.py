"""Finds the model that a path stands for: a saved one, a run's, or that of a checkpoint."""

import contextlib

import yaml
from etils import epath

from jaxdomain import storage
from jaxdomain.config.questions import run_of
from jaxdomain.errors import InputError
from jaxdomain.models.lora import merge_adapters
from jaxdomain.saved import KIND, Params, SavedModel, weights_digest
from jaxdomain.storage.runs import BASE_FILE, CHECKPOINTS, MODEL, PRETRAINED
from jaxdomain.training.checkpoints import list_checkpoints, read_checkpoint, read_progress


def find_model(path: epath.Path) -> epath.Path:
    """The sealed folder that a path stands for. Of a run that is its last model, and of a stage its newest step."""
    if not path.is_dir() or (path / storage.MANIFEST).exists():
        return path
    for name in (MODEL, PRETRAINED):
        if (path / name).is_dir():
            return path / name
    if steps := list_checkpoints(path):
        return steps[-1]
    for stage in ("finetune", "head", "pretrain"):
        if steps := list_checkpoints(path / CHECKPOINTS / stage) or list_checkpoints(path / stage):
            raise InputError(f"{path} holds no finished model. Name one of its checkpoints, such as {steps[-1]}.")
    return path


def read_model(folder: epath.Path) -> SavedModel:
    """Reads a saved model, or makes one of a checkpoint, with any adapters merged."""
    if storage.read_manifest(folder, KIND, "checkpoint")["kind"] == KIND:
        return SavedModel.load(folder)
    params, files = read_checkpoint(folder)
    if "model.json" not in files:
        raise InputError(
            f"{folder} is a checkpoint of a model of your own. Only jaxdomain's own models can be exported."
        )
    if "transformer" not in params:
        params["transformer"] = _frozen_transformer(folder, files[BASE_FILE].decode())
    if "adapters" in params:
        params["transformer"] = merge_adapters(params["transformer"], params.pop("adapters"))
    progress = read_progress(folder)
    history = [{"step": progress.step}, *progress.history]
    return SavedModel.from_files(files, params).trained(params, history, progress.step)


def _frozen_transformer(checkpoint: epath.Path, digest: str) -> Params:
    """The weights that a checkpoint's head or adapters were trained on, which it names by their digest."""
    own = checkpoint.parent.parent.parent
    run = run_of(own)
    places = [run / PRETRAINED, *storage.starting_with(run, f"{PRETRAINED}.old-"), own / MODEL]
    with contextlib.suppress(OSError, yaml.YAMLError, KeyError, TypeError):  # a hint, which only `jaxdomain run` leaves
        config = yaml.safe_load((own / "resolved.finetune.yaml").read_bytes())
        if named := config["finetune"]["pretrained"]:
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
