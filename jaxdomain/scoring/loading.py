"""Opens a folder with the framework that it was written for."""

from typing import Any

from jaxdomain import export, storage
from jaxdomain.errors import InputError
from jaxdomain.export.backend import ExportBackend
from jaxdomain.saved import KIND, SavedModel
from jaxdomain.scoring.scorer import Scorer
from jaxdomain.scoring.torch_scorer import TorchScorer


def load(path: storage.PathLike, *, backbone: Any = None) -> Scorer:
    """Opens a saved model, or an export, which then runs without JAX. No code is run from the folder.

    So a model that was trained with a `backbone` of your own needs that module again.
    """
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
