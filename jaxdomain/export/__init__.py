"""The export to PyTorch and ONNX. Nothing here imports JAX, and either runtime only when it is needed."""

from jaxdomain.export.dataset import ExampleDataset
from jaxdomain.export.folder import KIND, Differences, read_export, rewritten_weights, write_export
from jaxdomain.export.hub import check_access, check_model_id, upload
from jaxdomain.export.names import from_torch, is_stock_whole, to_torch
from jaxdomain.export.packages import runtime_problem, torch_problem, tracing_problem
from jaxdomain.export.sample import Sample

__all__ = [
    "KIND",
    "Differences",
    "ExampleDataset",
    "Sample",
    "check_access",
    "check_model_id",
    "from_torch",
    "is_stock_whole",
    "read_export",
    "rewritten_weights",
    "runtime_problem",
    "to_torch",
    "torch_problem",
    "tracing_problem",
    "upload",
    "write_export",
]
