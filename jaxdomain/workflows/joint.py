"""The second stage of a fine-tuning: the Transformer, or adapters on it, and the head learn together."""

import dataclasses
import math
from typing import Any

import jax
import optax

from jaxdomain import training
from jaxdomain.config.presets import flops_per_position
from jaxdomain.models import JointFusionModel
from jaxdomain.models.lora import drop_inputs, init_adapters, merge_adapters
from jaxdomain.saved import Params, SavedModel
from jaxdomain.scoring.jax_backend import JaxBackend
from jaxdomain.training.devices import to_host
from jaxdomain.workflows.finetuning import LAST_STAGE, Finetuning, FinetuningStage
from jaxdomain.workflows.stage import Weights

_SHARES = (0.25, 0.5)  # of the way from the first weights to the last
_merge_adapters = jax.jit(merge_adapters)


class JointStage(FinetuningStage):
    """A row holds the newest events of some users, and the examples that are read out of them.

    Args:
        tuning: The model, its examples and its settings.
        head: The weights that the head starts from. By default they are random.
    """

    name = LAST_STAGE

    def __init__(self, tuning: Finetuning, head: Params | None = None) -> None:
        super().__init__(tuning, tuning.config)
        self._head = head
        self._uses_lora = self.config.mode == "lora"
        self.trained_head = None if tuning.head_config is None else head
        model = tuning.model
        if self.config.embedding_dropout is not None:
            model = model.clone(config=model.config.replace(embedding_dropout=self.config.embedding_dropout))
        self.module = _Adapted(model, self.config.lora_dropout) if self._uses_lora else model
        self.rows = tuning.rows
        self.learning_rates = {"head": self.config.head_learning_rate}

        shape = model.config
        sizes = shape.num_layers, shape.hidden_size, shape.mlp_size, shape.context
        self.flops_per_row = shape.context * flops_per_position(*sizes, vocab_size=0, frozen=self._uses_lora)

    @property
    def facts(self) -> dict[str, Any]:
        context = self.tuning.model.config.context
        return {"context": context, "examples": f"{self.tuning.num_train:,}", "mode": self.config.mode}

    def make_weights(self) -> Weights:
        transformer = self.tuning.make_transformer()
        head = self._head or self.tuning.make_head()
        if not self._uses_lora:
            return Weights({"transformer": transformer, "head": head})
        adapters = init_adapters(jax.random.key(self.config.seed), transformer, self.config.lora_rank)
        return Weights({"adapters": adapters, "head": head}, frozen=transformer)

    def all_weights(self, params: Params) -> Params:
        if not self._uses_lora:
            return params
        return {"transformer": _merge_adapters(self.weights.frozen, params["adapters"]), "head": params["head"]}

    def evaluate(self, params: Params) -> dict[str, float]:
        validation = self.tuning.validation
        backend = JaxBackend(self.tuning.model, self.all_weights(params))
        return validation.metrics(backend, backend.embed(validation.windows))

    def model_of(self, run: training.Run) -> SavedModel:
        """The model at the best step or, if that is better on valid, at a share of the way to the last step.

        The head knows the train labels already, so these steps fit their noise as well as what is left of their signal.
        Going only part of the way keeps more of the signal than of the noise (Wortsman et al., 2022).
        """
        models = [super().model_of(run)]
        if self.trained_head is None or run.best_step is None:
            return models[0]
        last = to_host(run.state.params)
        for share in _SHARES:
            params = optax.incremental_update(last, self.params, share)
            metrics = {name: value for name, value in self.evaluate(params).items() if math.isfinite(value)}
            record = {"step": run.history[-1]["step"], "share": share, **metrics}
            models.append(self.tuning.untrained.trained(jax.device_get(self.all_weights(params)), [record]))
        return min(models, key=lambda model: model.statistics["metrics"].get(self.tuning.validation.metric, math.inf))


@dataclasses.dataclass(frozen=True, eq=False)
class _Adapted:
    """The model with a frozen Transformer. The weights that it trains are `adapters` and `head`."""

    model: JointFusionModel
    dropout: float

    def apply(self, transformer: Params, variables: Params, *inputs: Any, **mode: Any) -> Any:
        params = variables["params"]
        adapters = params["adapters"]
        if "rngs" in mode:
            adapters = drop_inputs(adapters, self.dropout, mode["rngs"]["dropout"])
        weights = {"transformer": transformer, "head": params["head"]}
        return self.model.apply({"params": weights, "adapters": {"transformer": {"layers": adapters}}}, *inputs, **mode)
