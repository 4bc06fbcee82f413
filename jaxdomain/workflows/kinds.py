"""How each kind of model is fitted to a log and pre-trained. No other workflow tells the kinds apart."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np

from jaxdomain.batch import LossFn
from jaxdomain.config.anchoring import Anchoring
from jaxdomain.config.model import DomainTransformerConfig
from jaxdomain.config.presets import POPULARITY_SPEED
from jaxdomain.config.recipe import Discovery
from jaxdomain.config.stages import PretrainConfig
from jaxdomain.data import Corpus, PackedDataset
from jaxdomain.errors import InputError
from jaxdomain.models import DomainTransformerForCausalLM
from jaxdomain.objectives.base_rates import base_logits, base_losses
from jaxdomain.objectives.causal import causal_lm_loss
from jaxdomain.objectives.objective import Objective, Observed
from jaxdomain.objectives.pretraining import PretrainingModel, make_objectives, objective_loss
from jaxdomain.objectives.rows import ObjectiveRows
from jaxdomain.rows.anchors import Timeline
from jaxdomain.rows.visits import fit_visits
from jaxdomain.saved import Params
from jaxdomain.schema import vector_fields
from jaxdomain.tokenizer import DomainTokenizer
from jaxdomain.training.devices import AXIS
from jaxdomain.workflows.discovery import shaped_for_discovery
from jaxdomain.workflows.spec import NO_OBJECTIVE


class Lesson(NamedTuple):
    """What a kind of model learns from histories."""

    module: nn.Module
    loss_fn: LossFn
    rows_of: Callable[[PackedDataset], Any]
    inputs_of: Callable[[Any], tuple[Any, ...]]
    """Takes from those rows what `init_params` needs."""
    primed: Callable[[Params, Any], Params] = lambda params, rows: params
    """Sets those of the random weights that can be counted from the rows."""
    recommends: bool = False
    """Whether the weights learn what `recommend` asks of them."""


def shaped_without_labels(shape: DomainTransformerConfig, corpus: Corpus, recipe: Discovery) -> DomainTransformerConfig:
    """The shape of a new model in a run that has no labels. A plain language model's stays as it is."""
    return shape if shape.anchoring is None else shaped_for_discovery(shape, corpus, recipe)


def fitted_anchoring(shape: DomainTransformerConfig, corpus: Corpus, length: int) -> Anchoring | None:
    """Refuses a corpus that this kind of model cannot read, and fills in what the default model knows of its log."""
    tokenizer, anchoring = corpus.tokenizer, shape.anchoring
    if anchoring is None:
        if vectors := vector_fields(tokenizer.schema.fields):
            raise InputError(
                f"A plain language model cannot read the vector '{vectors[0]}'. Use the default layout and read-out."
            )
        return None

    if tokenizer.scales is None:
        raise InputError(
            "A model that is read out at anchors needs the event layout and `tokenizer.values: true`. "
            "Fit the tokenizer with those, or set `model.readout: last`."
        )
    if anchoring.parts:  # a pre-trained model's is fitted already
        return anchoring
    anchoring = fit_visits(tokenizer.describe(anchoring), corpus.histories, corpus.holdout, length)
    if anchoring.base_losses != "auto":
        return anchoring
    everyone = np.arange(corpus.histories.num_users)
    observed = Observed.of(Timeline(corpus.histories, anchoring, length), corpus.holdout, everyone)
    return anchoring.replace(base_losses=base_losses(observed))


def lesson_for(
    model: DomainTransformerForCausalLM,
    tokenizer: DomainTokenizer,
    config: PretrainConfig,
    own: Mapping[str, Objective],
) -> Lesson:
    """The module, loss and rows that pre-train this model on the config's objectives and the caller's `own`."""
    if model.config.anchoring is None:
        _check_only_next_event(config, own)
        return Lesson(model, causal_lm_loss(tokenizer), rows_of=lambda dataset: dataset, inputs_of=lambda rows: ())

    shape, anchoring = model.config, model.config.anchoring
    axis_name = AXIS if config.parallelism == "pmap" else None
    objectives = make_objectives(anchoring, config.objectives, axis_name, own)
    if not objectives:
        raise InputError(NO_OBJECTIVE)

    def rows_of(dataset: PackedDataset) -> ObjectiveRows:
        timeline = Timeline(dataset.histories, anchoring, shape.context)
        observed = Observed.of(timeline, dataset.corpus.holdout, dataset.users)
        return ObjectiveRows.pack(observed, objectives, config.seed)

    module = PretrainingModel(shape, objectives, model.dtype, model.remat)
    return Lesson(
        module,
        objective_loss,
        rows_of,
        inputs_of=lambda rows: (rows[0],),
        primed=_at_base_rates,
        recommends="next_event" in objectives,
    )


def _at_base_rates(params: Params, rows: ObjectiveRows) -> Params:
    """Starts the guesses at the base rates. Their biases would take hundreds of steps to get there."""
    logits = base_logits(rows.observed)
    counted = {"transformer/next_event/bias": logits, "objectives_next_event/popularity": logits / POPULARITY_SPEED}

    def start(path: jax.tree_util.KeyPath, drawn: Any) -> Any:
        return counted.get(jax.tree_util.keystr(path, simple=True, separator="/"), drawn)

    return jax.tree.map_with_path(start, params)


def _check_only_next_event(config: PretrainConfig, own: Mapping[str, Objective]) -> None:
    others = config.objectives.model_dump(exclude={"next_event"}, exclude_unset=True)
    if own or any(others.values()) or not config.objectives.next_event:
        raise InputError(
            "A plain language model (`model.layout: flat` or `model.readout: last`) learns `next_event` alone. "
            "Remove the other objectives from pretrain.objectives."
        )
