"""What is trained, and how, apart from any rows and devices."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import optax
from flax.training.train_state import TrainState
from jaxtyping import PyTree

from jaxdomain.batch import LossFn
from jaxdomain.config.training import TrainConfig
from jaxdomain.errors import InputError
from jaxdomain.training.optimizer import ConfiguredOptimizer, make_optimizer
from jaxdomain.training.options import Adaptation
from jaxdomain.training.state import ScaledTrainState


@dataclasses.dataclass(frozen=True)
class Learner:
    """A model with its loss and its optimizer. `start` is the initial weights, or a state to go on from."""

    apply_fn: Callable[..., Any]
    start: PyTree | TrainState
    loss_fn: LossFn
    config: TrainConfig
    tx: optax.GradientTransformation | None
    adaptation: Adaptation

    def __post_init__(self) -> None:
        if self.own_optimizer is not None and self.adaptation.learning_rates:
            raise InputError(
                "learning_rates would have no effect on an optimizer of your own. Use optax.partition in it."
            )
        if self.goes_on and self.config.precision == "fp16" and not isinstance(self.start, ScaledTrainState):
            raise InputError("precision is fp16, but the state has no loss scale. Create it with loss_scaling=True.")

    @property
    def goes_on(self) -> bool:
        """Whether it starts from a state."""
        return isinstance(self.start, TrainState)

    @property
    def params(self) -> PyTree:
        """The initial weights."""
        return self.start.params if self.goes_on else self.start

    @property
    def steps_taken(self) -> int:
        return int(self.start.step) if self.goes_on else 0

    @property
    def own_optimizer(self) -> optax.GradientTransformation | None:
        """The optimizer that the caller built, or None if the config decides it."""
        if self.tx is None and self.goes_on and not isinstance(self.start.tx, ConfiguredOptimizer):
            return self.start.tx
        return self.tx

    def state_maker(self, num_steps: int) -> Callable[[PyTree], TrainState]:
        """Returns the pure function from `start` to the first state of a run of this length."""
        tx = self.own_optimizer or make_optimizer(self.config, num_steps, self.adaptation.learning_rates)
        if self.goes_on:
            _check_fits(tx, self.start)
            return lambda state: state.replace(apply_fn=self.apply_fn, tx=tx)
        kind = ScaledTrainState if self.config.precision == "fp16" else TrainState
        return lambda params: kind.create(apply_fn=self.apply_fn, params=params, tx=tx)


def _check_fits(tx: optax.GradientTransformation, state: TrainState) -> None:
    needed: object = jax.tree.structure(jax.eval_shape(tx.init, state.params))
    if needed != jax.tree.structure(state.opt_state):
        raise InputError(
            "The state is of another optimizer than this run's. Set `optimizer` as it was, "
            "or start from the state's `params`."
        )
