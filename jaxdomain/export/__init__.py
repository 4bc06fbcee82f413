"""The PyTorch export. Nothing here imports JAX, and writing one needs no torch."""

from jaxdomain.export.dataset import ExampleDataset
from jaxdomain.export.folder import KIND, Differences, read_export, rewritten_weights, torch_problem, write_export
from jaxdomain.export.hub import check_access, check_model_id, upload
from jaxdomain.export.names import from_torch, is_stock_whole, to_torch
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
    "to_torch",
    "torch_problem",
    "upload",
    "write_export",
]
