"""Checks that a model gives the same outputs in JAX, in PyTorch and in ONNX Runtime."""

import contextlib
import dataclasses
import pathlib
from collections.abc import Mapping

import jax
import numpy as np

from jaxdomain.errors import RunError
from jaxdomain.export import Differences, Sample, to_torch
from jaxdomain.export.backend import ExportBackend
from jaxdomain.export.folder import read_tensors
from jaxdomain.models import DomainTransformerForCausalLM
from jaxdomain.saved import SavedModel, flatten, unflatten
from jaxdomain.scoring.jax_backend import JaxBackend
from jaxdomain.scoring.predictor import Backend

ONNX = "ONNX "
"""What the name of an output starts with if ONNX Runtime gave it, and not PyTorch."""
TOLERANCE = 1e-4

Outputs = dict[str, np.ndarray]


def check_agreement(saved: SavedModel, graphs: Mapping[str, bytes], export: pathlib.Path) -> Differences:
    """Runs a model, its export and any graphs on sample inputs. It refuses differences beyond those of rounding."""
    sample = Sample.of(saved)
    expected = _run_in_jax(saved, sample)
    differences = _differences(expected, _run_export(saved, graphs, export, sample))
    if all(difference <= TOLERANCE for difference in differences.values()):  # a NaN fails too
        return differences
    # A deep model can amplify rounding a thousandfold. Flipping each weight's last bit shows how much this one does.
    rounding = _differences(expected, _run_in_jax(_with_last_bits_flipped(saved), sample))
    allowed = {name: TOLERANCE + min(10 * change, 100 * TOLERANCE) for name, change in rounding.items()}
    if all(difference <= allowed[name.removeprefix(ONNX)] for name, difference in differences.items()):
        return differences
    raise RunError(
        f"JAX and the export differ by more than {TOLERANCE:.0e} ({describe_differences(differences)}), and by more "
        "than rounding explains, so nothing was written."
    )


def describe_differences(differences: Differences) -> str:
    return ", ".join(f"{name} {difference:.1e}" for name, difference in differences.items())


def _with_last_bits_flipped(saved: SavedModel) -> SavedModel:
    flipped = {name: (x.view(np.int32) ^ 1).view(x.dtype) for name, x in flatten(saved.params).items()}
    return dataclasses.replace(saved, params=unflatten(flipped))


def _differences(expected: Outputs, found: Outputs) -> Differences:
    """The largest difference in each output. Rounding grows with the numbers, so large ones are compared relatively."""
    differences = {}
    for name, values in found.items():
        in_jax = expected[name.removeprefix(ONNX)]
        sizes = np.abs(in_jax)
        units = sizes.clip(min=max(np.quantile(sizes, 0.9), 1))
        differences[name] = float(np.max(np.abs(in_jax - values) / units))
    return differences


def _run_in_jax(saved: SavedModel, sample: Sample) -> Outputs:
    device = jax.local_devices()[0]
    with contextlib.suppress(RuntimeError):  # an accelerator rounds otherwise, but JAX_PLATFORMS may rule the CPU out
        device = jax.local_devices(backend="cpu")[0]
    shape = saved.config.transformer.replace(attention="xla")
    params = jax.device_get(saved.params)
    backend = JaxBackend(JaxBackend.of(saved).model.clone(config=shape), params, [device])
    with jax.default_device(device), jax.default_matmul_precision("highest"):
        logits = jax.jit(DomainTransformerForCausalLM(shape).apply)({"params": params}, *sample.tokens)
    return {"logits": np.asarray(logits)[sample.tokens.segment_ids > 0]} | _run(backend, saved, sample)


def _run_export(saved: SavedModel, graphs: Mapping[str, bytes], folder: pathlib.Path, sample: Sample) -> Outputs:
    """What the files in a folder give: through stock transformers, through the module, and through the graphs."""
    from jaxdomain.export.stock_logits import stock_logits

    heads = {name: part for name, part in saved.params.items() if name.startswith("objectives_")}
    tensors = read_tensors(folder) | to_torch(heads)
    outputs = {"logits": stock_logits(folder, sample.tokens)[sample.tokens.segment_ids > 0]}
    outputs |= _run(ExportBackend(saved, tensors), saved, sample)
    if graphs:
        from jaxdomain.export.onnx_runtime import OnnxRuntime

        in_onnx = _run(ExportBackend(saved, tensors, OnnxRuntime(graphs)), saved, sample)
        outputs |= {ONNX + name: values for name, values in in_onnx.items()}
    return outputs


def _run(backend: Backend, saved: SavedModel, sample: Sample) -> Outputs:
    """All that the model can say of the sample."""
    outputs = {"embeddings": backend.embed(sample.rows)}
    if sample.features is not None:
        outputs["head outputs"] = backend.head(outputs["embeddings"], sample.features)
    if saved.catalogue is not None:
        outputs["queries"] = backend.queries(sample.rows)
    if "objectives_next_event" in saved.params:
        surprise = backend.answer("next_event", sample.rows)
        outputs["surprises"] = np.column_stack([surprise.whole, surprise.by_part])
    if "objectives_forecast" in saved.params:
        forecast = backend.answer("forecast", sample.rows)
        outputs["forecasts"] = np.hstack([forecast.p_any, forecast.num_events, forecast.volume])
    return outputs
