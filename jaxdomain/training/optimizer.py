"""AdamW or Muon, clipping and the learning rate's schedule, all from Optax."""

import functools
import logging
from collections.abc import Mapping

import jax
import numpy as np
import optax
from jaxtyping import PyTree

from jaxdomain.config.training import TrainConfig
from jaxdomain.errors import InputError

logger = logging.getLogger(__name__)

_LEAST_MATRIX = 32  # a narrower one has too few directions for Muon to even out


class ConfiguredOptimizer(optax.GradientTransformationExtraArgs):
    """An optimizer made from a config. Its schedule ends with its run, so a run that continues a state replaces it."""


def make_optimizer(
    config: TrainConfig, num_steps: int, learning_rates: Mapping[str, float] | None = None
) -> optax.GradientTransformation:
    """Clipping, then AdamW or Muon. `learning_rates` gives top-level keys of the weights a peak rate of their own."""
    warmup = config.warmup_for(num_steps)
    if warmup > num_steps:
        logger.warning(
            "The warm-up of %d steps is longer than the run of %d, so the learning rate never reaches its peak. "
            "Lower warmup_steps, or set warmup_ratio.",
            warmup,
            num_steps,
        )

    def at_rate(peak: float) -> optax.GradientTransformation:
        schedule = make_schedule(config, num_steps, peak)
        if config.optimizer == "muon":
            return _muon(schedule, config.weight_decay)
        return optax.adamw(schedule, weight_decay=config.weight_decay, mask=_decays)

    tx = at_rate(config.learning_rate)
    if learning_rates:
        groups = {key: at_rate(peak) for key, peak in learning_rates.items()}
        tx = optax.partition(groups | {"": tx}, functools.partial(_groups, learning_rates))
    clip = optax.identity() if config.max_grad_norm is None else optax.clip_by_global_norm(config.max_grad_norm)
    return ConfiguredOptimizer(*optax.chain(clip, tx))


def make_schedule(config: TrainConfig, num_steps: int, peak: float | None = None) -> optax.Schedule:
    """The learning rate as a function of the updates made so far. No step of the run has a rate of zero."""
    peak = config.learning_rate if peak is None else peak
    warmup = config.warmup_for(num_steps)
    rest = max(num_steps - warmup, 1)
    decay = {
        "cosine": optax.cosine_decay_schedule(peak, rest),
        "linear": optax.linear_schedule(peak, 0.0, rest),
        "constant": optax.constant_schedule(peak),
    }[config.lr_scheduler_type]
    if not warmup:
        return decay
    return optax.join_schedules([optax.linear_schedule(peak / (warmup + 1), peak, warmup), decay], [warmup])


def _muon(schedule: optax.Schedule, weight_decay: float) -> optax.GradientTransformation:
    """Muon (Jordan et al., 2024), with updates as large as AdamW's (Liu et al., 2025), so that both take one rate.

    The momenta are shorter than usual, to suit runs of some hundred steps.
    """

    def kind(path: jax.tree_util.KeyPath, leaf: jax.Array) -> str:
        is_kernel = jax.tree_util.keystr(path[-1:], simple=True) == "kernel"
        is_wide = sum(size >= _LEAST_MATRIX for size in leaf.shape) >= 2
        return "matrix" if is_kernel and is_wide else "other"

    def matrix_axes(kernel: jax.Array) -> optax.contrib.MuonDimensionNumbers:
        """The two longest. Any other stacks the matrices of several layers, or of an ensemble's members."""
        longest = np.argsort(kernel.shape, kind="stable")[-2:]
        return optax.contrib.MuonDimensionNumbers(*sorted(longest.tolist()))

    axes = functools.partial(jax.tree.map, matrix_axes)
    muon = optax.contrib.muon(
        schedule, beta=0.9, weight_decay=weight_decay, consistent_rms=0.2, muon_weight_dimension_numbers=axes
    )
    adamw = optax.adamw(schedule, b2=0.98, weight_decay=weight_decay, mask=_decays)
    return optax.partition({"matrix": muon, "other": adamw}, functools.partial(jax.tree.map_with_path, kind))


def _decays(params: PyTree) -> PyTree:
    """Which weights decay. Names count too, because `nn.scan` and ensembles stack norms and biases into matrices."""

    def decays(path: jax.tree_util.KeyPath, leaf: jax.Array) -> bool:
        name = jax.tree_util.keystr(path[-1:], simple=True)
        return jax.numpy.ndim(leaf) >= 2 and name != "scale" and not name.endswith("bias")

    return jax.tree.map_with_path(decays, params)


def _groups(learning_rates: Mapping[str, float], params: PyTree) -> PyTree:
    if unknown := [key for key in learning_rates if key not in params]:
        raise InputError(f"learning_rates names {unknown[0]!r}, but the weights have only: {', '.join(params)}.")
    return jax.tree.map_with_path(lambda path, _: path[0].key if path[0].key in learning_rates else "", params)
