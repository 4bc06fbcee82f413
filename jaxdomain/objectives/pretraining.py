"""Pre-training as a weighted sum of objectives."""

from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from jaxdomain.batch import PAD, Anchors, Events
from jaxdomain.config.anchoring import Anchoring
from jaxdomain.config.model import DomainTransformerConfig
from jaxdomain.config.stages import ObjectivesConfig
from jaxdomain.errors import InputError
from jaxdomain.models.anchored import AnchoredTransformer
from jaxdomain.objectives.contract import Sums, dropout_mode
from jaxdomain.objectives.contrastive import ContrastiveObjective
from jaxdomain.objectives.forecast import ForecastObjective
from jaxdomain.objectives.next_event import NextEventObjective
from jaxdomain.objectives.objective import Losses, Objective, ObjectiveBatch
from jaxdomain.rows.anchors import NUM_CALENDAR

OBJECTIVES = {"next_event": NextEventObjective, "forecast": ForecastObjective, "contrastive": ContrastiveObjective}


def make_objectives(
    anchoring: Anchoring,
    weights: ObjectivesConfig,
    axis_name: str | None = None,
    own: Mapping[str, Objective] = {},
) -> dict[str, Objective]:
    """Our objectives and the caller's `own`, set up for this model. Those with a weight of 0 are left out."""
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
        events = batch.events
        encoded = self.transformer.encode(events, train)
        if self.is_initializing():  # the read-out has all its weights, whichever of them the objectives train
            self.transformer.read(encoded, _any_anchors(len(events.input_ids)))

        is_real = events.is_entry.any(axis=1)
        num_rows = is_real.sum()
        total = jnp.zeros(())
        aux: dict[str, Any] = {"events": events.is_event.sum(), "tokens": jnp.sum(events.input_ids != PAD)}
        for name, objective in self.objectives.items():
            result = objective(self.transformer, encoded, batch.targets[name], train)
            losses, logged = _checked(name, result, is_real.shape)
            loss = jnp.sum(losses, where=is_real)
            total += objective.weight * loss
            aux |= {f"objective/{name}": (loss, num_rows), **logged}
        return total, num_rows, aux

    def answer(self, events: Events, anchors: Anchors) -> Any:
        """What the model's one objective has learned to say at these anchors."""
        (objective,) = self.objectives.values()
        return objective.answer(self.transformer, self.transformer.encode(events), anchors)


def objective_loss(params: Any, apply_fn: Callable[..., Any], batch: ObjectiveBatch, key: Array | None) -> Sums:
    """The `loss_fn` of a `PretrainingModel`."""
    return apply_fn({"params": params}, batch, **dropout_mode(key))


def _any_anchors(num_rows: int) -> Anchors:
    shape = num_rows, 1
    return Anchors(newest=jnp.zeros(shape, int), idle=jnp.zeros(shape), calendar=jnp.zeros((*shape, NUM_CALENDAR)))


def _checked(name: str, result: Any, shape: tuple[int, ...]) -> Losses:
    """Refuses what a user's objective returned, unless it is a pair that starts with a loss for each row."""
    match result:
        case (losses, logged) if jnp.shape(losses) == shape:
            return losses, logged
    raise InputError(f"The objective {name!r} must return a loss for each row, and a dict of what to log.")
