"""`jaxdomain export` and `import`: from a saved model or a checkpoint to PyTorch, and back."""

from jaxdomain.converting.conversions import Conversion, export_to_torch, import_from_torch

__all__ = ["Conversion", "export_to_torch", "import_from_torch"]
