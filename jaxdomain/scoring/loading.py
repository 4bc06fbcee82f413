"""Opens a folder with the framework that it was written for."""

import logging
from typing import Any

from etils import epath

from jaxdomain import export, storage
from jaxdomain.config.questions import UNNAMED, QuestionList, question_folder
from jaxdomain.errors import InputError
from jaxdomain.export.backend import ExportBackend
from jaxdomain.ingest.names import listing
from jaxdomain.saved import KIND, SavedModel
from jaxdomain.scoring.questions import Questions
from jaxdomain.scoring.scorer import Scorer
from jaxdomain.scoring.torch_scorer import TorchScorer
from jaxdomain.storage.runs import MODEL, PRETRAINED

logger = logging.getLogger(__name__)


def load(path: storage.PathLike, *, backbone: Any = None) -> Scorer | Questions:
    """Opens a saved model, or an export, which then runs without JAX. No code is run from the folder.

    So a model that was trained with a `backbone` of your own needs that module again. The folder of a run with
    questions, or of its export, gives `Questions`.
    """
    scorers = {name: load_model(folder, backbone=backbone) for name, folder in models_in(path).items()}
    return scorers[UNNAMED] if UNNAMED in scorers else Questions(scorers)


def models_in(path: storage.PathLike) -> dict[str, epath.Path]:
    """The folder of each model that a path stands for, by its question. That of a single model is `UNNAMED`."""
    folder = storage.as_path(path)
    listed = QuestionList.read(folder)
    if listed is None:
        is_run = not storage.kind_of(folder) and storage.kind_of(folder / MODEL)
        return {UNNAMED: folder / MODEL if is_run else folder}
    models = listed.models(folder)
    if not models:
        raise InputError(f"No question of {path} has a model yet. Run its config to the end.")
    for name in (name for name in listed.names if name not in models):
        logger.warning("The question '%s' has no model. %s", name, listed.failures.get(name, "It is not finished."))
    return models


def load_model(path: storage.PathLike, *, backbone: Any = None) -> Scorer:
    """Opens the folder of one model, as `load` does."""
    if listed := QuestionList.read(folder := storage.as_path(path)):
        raise InputError(
            f"{path} has the questions {listing(listed.names)}, and this takes one model. Name one, such as "
            f"{question_folder(folder, listed.names[0]) / MODEL}, or {folder / PRETRAINED}."
        )
    if storage.read_manifest(path, KIND, export.KIND)["kind"] == KIND:
        from jaxdomain.scoring.jax_backend import JaxBackend

        saved = SavedModel.load(path).with_backbone(backbone, path)
        return Scorer(saved, JaxBackend.of(saved))
    return _load_export(path)


def _load_export(path: storage.PathLike) -> TorchScorer:
    saved, tensors, graphs = export.read_export(path)
    onnx_problem = export.runtime_problem() if graphs else None
    if graphs and not onnx_problem:
        from jaxdomain.export.onnx_runtime import OnnxRuntime

        return TorchScorer(saved, ExportBackend(saved, tensors, OnnxRuntime(graphs)))
    if problem := export.torch_problem():
        if onnx_problem:
            raise InputError(f"{path} is an export with ONNX graphs, but {onnx_problem}")
        raise InputError(f"{path} is a PyTorch export without ONNX graphs (see --onnx), and {problem}")
    return TorchScorer(saved, ExportBackend(saved, tensors))
