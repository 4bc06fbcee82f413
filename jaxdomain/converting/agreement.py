"""Checks that a model gives the same outputs in JAX and in PyTorch."""

import contextlib
import dataclasses
import pathlib

import jax
import numpy as np

from jaxdomain.errors import RunError
from jaxdomain.export import Differences, Sample
from jaxdomain.models import DomainTransformerForCausalLM
from jaxdomain.saved import SavedModel, flatten, unflatten
from jaxdomain.scoring.jax_backend import JaxBackend

TOLERANCE = 1e-4

Outputs = dict[str, np.ndarray]


def check_agreement(saved: SavedModel, export: pathlib.Path) -> Differences:
    """Runs a model and its export on sample inputs, and refuses differences that rounding does not explain."""
    from jaxdomain.export.backend import run_sample

    sample = Sample.of(saved)
    expected = _run_in_jax(saved, sample)
    differences = _differences(expected, run_sample(export, saved, sample))
    if all(difference <= TOLERANCE for difference in differences.values()):  # a NaN fails too
        return differences
    # A deep model can amplify rounding a thousandfold. Flipping each weight's last bit shows how much this one does.
    rounding = _differences(expected, _run_in_jax(_with_last_bits_flipped(saved), sample))
    allowed = {name: TOLERANCE + min(10 * change, 100 * TOLERANCE) for name, change in rounding.items()}
    if all(difference <= allowed[name] for name, difference in differences.items()):
        return differences
    raise RunError(
        f"JAX and PyTorch differ by more than {TOLERANCE:.0e} ({describe_differences(differences)}), and by more than "
        "rounding explains, so nothing was written."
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
        sizes = np.abs(expected[name])
        units = sizes.clip(min=max(np.quantile(sizes, 0.9), 1))
        differences[name] = float(np.max(np.abs(expected[name] - values) / units))
    return differences


def _run_in_jax(saved: SavedModel, sample: Sample) -> Outputs:
    device = jax.local_devices()[0]
    with contextlib.suppress(RuntimeError):  # an accelerator rounds otherwise, but JAX_PLATFORMS may rule the CPU out
        device = jax.local_devices(backend="cpu")[0]
    shape = saved.config.transformer.replace(attention="xla")
    params = jax.device_get(saved.params)
    backend = JaxBackend(JaxBackend.of(saved).model.clone(config=shape), params, [device])
    outputs = {"embeddings": backend.embed(sample.rows)}
    if sample.features is not None:
        outputs["head outputs"] = backend.head(outputs["embeddings"], sample.features)
    with jax.default_device(device), jax.default_matmul_precision("highest"):
        logits = jax.jit(DomainTransformerForCausalLM(shape).apply)({"params": params}, *sample.tokens)
    return outputs | {"logits": np.asarray(logits)[sample.tokens.segment_ids > 0]}
