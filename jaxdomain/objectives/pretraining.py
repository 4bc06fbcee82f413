"""Pre-training as a weighted sum of objectives."""

from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from jaxdomain.batch import BOS, PAD, Anchors, Events
from jaxdomain.config.model import Anchoring, DomainTransformerConfig
from jaxdomain.config.stages import ObjectivesConfig
from jaxdomain.errors import InputError
from jaxdomain.models.anchored import AnchoredTransformer
from jaxdomain.objectives.contract import Sums, dropout_mode
from jaxdomain.objectives.contrastive import ContrastiveObjective
from jaxdomain.objectives.forecast import ForecastObjective
from jaxdomain.objectives.next_event import NextEventObjective
from jaxdomain.objectives.objective import Objective, ObjectiveBatch
from jaxdomain.rows.anchors import NUM_CALENDAR

OBJECTIVES = {"next_event": NextEventObjective, "forecast": ForecastObjective, "contrastive": ContrastiveObjective}


def make_objectives(
    anchoring: Anchoring, weights: ObjectivesConfig, axis_name: str | None = None, own: Mapping[str, Objective] = {}
) -> dict[str, Objective]:
    """Ours and the caller's `own`, as far as they have a weight."""
    for name, objective in own.items():
        if name in OBJECTIVES or not name.isidentifier() or not isinstance(objective, Objective):
            raise InputError(
                f"Give the objective {name!r} as an instance of `Objective`, under a word that is none of ours."
            )
    objectives = {name: OBJECTIVES[name](weight=weight) for name, weight in weights} | dict(own)
    return {
        name: each.clone(anchoring=anchoring, axis_name=axis_name) for name, each in objectives.items() if each.weight
    }


class PretrainingModel(nn.Module):
    """An `AnchoredTransformer` under its objectives. Called with a batch, it returns what a `loss_fn` does."""

    config: DomainTransformerConfig
    objectives: Mapping[str, Objective]
    dtype: Any = jnp.float32
    remat: bool = False

    def setup(self) -> None:
        self.transformer = AnchoredTransformer(self.config, self.dtype, self.remat)

    def __call__(self, batch: ObjectiveBatch, *, train: bool = False) -> Sums:
        """Each row counts once, so that the objectives keep their weights however a batch is split."""
        encoded, ids = self.transformer.encode(batch.events, train), batch.events.input_ids
        if self.is_initializing():  # the read-out has all its weights, whichever of them the objectives train
            first = batch.events.places[:, :1]
            self.transformer.read(encoded, Anchors(first, first * 0.0, jnp.zeros((*first.shape, NUM_CALENDAR))))
        is_real = ids[:, 0, 0] != PAD
        total, rows = jnp.zeros(()), is_real.sum()
        aux: dict[str, Any] = {"events": jnp.sum(ids[..., 0] > BOS), "tokens": jnp.sum(ids != PAD)}
        for name, objective in self.objectives.items():
            result = objective(self.transformer, encoded, batch.targets[name], train)
            if not isinstance(result, tuple) or jnp.shape(result[0]) != (len(ids),):
                raise InputError(f"The objective {name!r} must return a loss for each row, and a dict of what to log.")
            loss, details = jnp.sum(result[0], where=is_real), result[1]
            total += objective.weight * loss
            aux |= {f"objective/{name}": (loss, rows), **details}
        return total, rows, aux

    def answer(self, events: Events, anchors: Anchors) -> Array:
        """What the model's one objective has learned to say at these anchors."""
        (objective,) = self.objectives.values()
        return objective.answer(self.transformer, self.transformer.encode(events), anchors)


def objective_loss(params: Any, apply_fn: Callable[..., Any], batch: ObjectiveBatch, key: Array | None) -> Sums:
    """The `loss_fn` of a `PretrainingModel`."""
    return apply_fn({"params": params}, batch, **dropout_mode(key))
