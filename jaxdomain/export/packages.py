"""Whether the packages that an export needs are installed. Each function gives the reason and the remedy, or None."""

import importlib
import os


def torch_problem() -> str | None:
    """Why an export cannot run in PyTorch here."""
    return _problem(["torch", "transformers"], "'jaxdomain[torch]'")


def runtime_problem() -> str | None:
    """Why an export's ONNX graphs cannot run here."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports to its maker from its first import on
    return _problem(["onnxruntime"], "onnxruntime")


def tracing_problem() -> str | None:
    """Why ONNX graphs cannot be written and checked here."""
    if runtime_problem():
        return _problem(["onnxruntime"], "'jaxdomain[onnx]'")
    return _problem(["torch", "transformers", "onnx", "onnxscript"], "'jaxdomain[onnx]'")


def _problem(packages: list[str], requirement: str) -> str | None:
    for package in packages:
        try:
            importlib.import_module(package)
        except ImportError as error:
            cause = "is not installed" if error.name == package else f"cannot be imported ({error})"
            return f"{package} {cause}. Install it with: pip install {requirement}"
    return None
