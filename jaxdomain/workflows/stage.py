"""A stage of training, described once for the command line, for Python and for `plan`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxdomain import storage, training
from jaxdomain.batch import LossFn
from jaxdomain.config.defaults import keep_defaults
from jaxdomain.config.stages import SIDE_EFFECTS
from jaxdomain.config.training import TrainConfig
from jaxdomain.data import Corpus
from jaxdomain.errors import InputError
from jaxdomain.models import DomainTransformerForCausalLM, JointFusionModel
from jaxdomain.models.backbones import check_backbone
from jaxdomain.record import Defaults
from jaxdomain.rows.visits import fit_visits
from jaxdomain.saved import Params
from jaxdomain.schema import vector_fields
from jaxdomain.scoring.scorer import Scorer

Model = TypeVar("Model", DomainTransformerForCausalLM, JointFusionModel)


@dataclasses.dataclass(frozen=True)
class Stage:
    """All that decides a step. `weights` makes the initial ones: those to train, and any that stay frozen."""

    name: str
    apply_fn: Callable[..., Any]
    weights: Callable[[], tuple[Params, Params | None]]
    rows: training.Rows
    loss_fn: LossFn
    config: TrainConfig
    learning_rates: Mapping[str, float] | None = None
    penalty_fn: Callable[[Params], jax.Array] | None = None

    def train(self, fingerprint: Mapping[str, Any], **options: Any) -> training.Run:
        """`options` are those of `training.train`. The config's later keys join the fingerprint."""
        params, frozen = self.weights()
        later = self.config.stored(include=self.config.old_values().keys() - SIDE_EFFECTS)
        options |= self._objective() | {
            "stage": self.name,
            "frozen": frozen,
            "fingerprint": {**fingerprint, self.name: later},
        }
        return training.train(self.apply_fn, jax.device_get(params), self.rows, self.config, **options)

    def trace(self, devices: Sequence[Any]) -> jax.stages.Traced:
        """The step that `train` would compile for these devices. No weights are made."""
        params, frozen = jax.eval_shape(self.weights)
        options: dict[str, Any] = self._objective() | {"devices": devices, "frozen_shapes": frozen}
        return training.trace_step(self.apply_fn, params, self.rows[0], self.config, **options)

    def _objective(self) -> dict[str, Any]:
        return {"loss_fn": self.loss_fn, "learning_rates": self.learning_rates, "penalty_fn": self.penalty_fn}


@dataclasses.dataclass(frozen=True)
class ModelRun(training.Run):
    """A `Run` of one of our models, with a `scorer` that embeds, predicts and saves."""

    scorer: Scorer = dataclasses.field(repr=False)


def output_defaults(output: str | None) -> Defaults | None:
    """Those that this output started with. Every host must call it."""
    return None if output is None else training.hosts.on_first_host(lambda: keep_defaults(storage.as_path(output)))


def configure(model: Model, corpus: Corpus, config: TrainConfig, length: int) -> Model:
    """The model fitted to the corpus, with the rows' length as its context, and the config's precision and remat."""
    tokenizer, anchoring = corpus.tokenizer, model.config.anchoring
    if model.config.vocab_size != tokenizer.vocab_size:
        raise InputError(
            f"The model's vocab_size is {model.config.vocab_size}, but the tokenizer's is {tokenizer.vocab_size}. "
            "Build its config with vocab_size=tokenizer.vocab_size."
        )
    if anchoring is not None and tokenizer.scales is None:
        raise InputError(
            "A model that is read out at anchors needs the event layout and `tokenizer.values: true`. "
            "Fit the tokenizer with those, or set `model.readout: last`."
        )
    if anchoring is None and (vectors := vector_fields(tokenizer.schema.fields)):
        raise InputError(
            f"A plain language model cannot read the vector '{vectors[0]}'. Use the default layout and read-out."
        )
    if model.config.backbone is not None:
        check_backbone(model.config.backbone, model.config.hidden_size, length)
    if anchoring is not None and not anchoring.parts:
        anchoring = fit_visits(tokenizer.describe(anchoring), corpus.histories, corpus.holdout, length)
    return model.clone(
        config=model.config.replace(field_slots=tokenizer.field_slots, context=length, anchoring=anchoring),
        dtype=training.activation_dtype(config.precision),
        remat=model.remat or config.gradient_checkpointing,
    )


def init_params(model: Any, seed: int, *row: Any) -> Params:
    """Initial weights, which depend on the seed and the shape alone. `row` is the inputs, without a batch axis."""
    plain = model.clone(config=model.config.replace(attention="xla"))
    blank = np.ones((model.config.context, sum(model.config.field_slots)), np.int32)
    inputs = jax.tree.map(lambda x: x[None], row or (blank,))
    return jax.device_get(jax.jit(plain.init)(jax.random.key(seed), *inputs)["params"])
