"""The client: weights, an optimizer, the gradient so far, and a counter of requests."""

import dataclasses
import logging
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from jaxtyping import Array, PyTree

from jaxdomain import storage
from jaxdomain.errors import InputError, RunError, check_count
from jaxdomain.research.client import passes
from jaxdomain.research.client.chunks import bucket, cut_chunks, microbatches
from jaxdomain.research.client.data import Datum, Item, check_data, refuse_other_loss_inputs
from jaxdomain.tokenizer import DomainTokenizer
from jaxdomain.training.params import load_params, save_params
from jaxdomain.training.state import create_state

logger = logging.getLogger(__name__)

CustomLoss = Callable[[Sequence[Datum], list[Array]], Any]

_ADAM = optax.inject_hyperparams(optax.adam, hyperparam_dtype=jnp.float32)(learning_rate=1e-3)
_CAUSES = "If the model has a table of positions, give the client its size as max_length. Else lower the learning rate."


@dataclasses.dataclass(frozen=True, eq=False)
class ForwardResult:
    """What `forward`, `forward_backward` and `forward_backward_custom` return.

    Attributes:
        logprobs: Of each datum's targets, in their shape. A pad target has 0.
        loss: `-sum(weights * logprobs)` over all the data, or the value of the custom loss.
        metrics: `weight`, the sum of the weights, and `mean_loss`, which is `loss / weight`; or the custom loss's own.
        request_ids: One for each chunk of each pass.
    """

    logprobs: list[np.ndarray] = dataclasses.field(repr=False)
    loss: float
    metrics: dict[str, float]
    request_ids: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class OptimStepResult:
    """What `optim_step` returns. `grad_norm` is taken before any clipping."""

    grad_norm: float
    skipped: bool
    request_id: int


class TrainingClient:
    """Trains a causal language model from a hand-written loop. A call that raises changes nothing.

    The model runs without dropout, so that the two passes of a custom loss see the same function.

    Args:
        model: A Flax module from ids [B, T] to logits [B, T, V], in which no position sees a later one.
        params: Its weights, or all that `model.init` returned.
        tx: Any Optax optimizer. By default Adam at 1e-3, with a rate that `optim_step` can set.
        tokenizer: For a `DomainTransformerForCausalLM`. It makes id 0 padding and, in the event layout, gives each
            slot its own part of the vocabulary.
        max_length: The most positions that the model takes, if it has a limit. Padding stops there too.
        max_chunk_items: The most data in a chunk.
        max_chunk_bytes: The most bytes in a chunk, at 12 for each target.
        microbatch_positions: How many positions run at once, padding included. Lower it to save memory.

    Example:
        >>> model = nn.Sequential([nn.Embed(5, 8), nn.Dense(5)])
        >>> client = TrainingClient(model, model.init(jax.random.key(0), jnp.zeros((1, 1), int)))
        >>> data = [Datum([1, 2, 3], {"target_tokens": [2, 3, 4]})]
        >>> before = client.forward_backward(data)
        >>> client.optim_step(learning_rate=0.01).request_id, client.forward(data).loss < before.loss
        (1, True)
    """

    def __init__(
        self,
        model: nn.Module,
        params: PyTree,
        tx: optax.GradientTransformation = _ADAM,
        *,
        tokenizer: DomainTokenizer | None = None,
        max_length: int | None = None,
        max_chunk_items: int = 1024,
        max_chunk_bytes: int = 5_000_000,
        microbatch_positions: int = 2048,
    ) -> None:
        self._max_length = None if max_length is None else check_count("max_length", max_length)
        self._max_chunk_items = check_count("max_chunk_items", max_chunk_items)
        self._max_chunk_bytes = check_count("max_chunk_bytes", max_chunk_bytes)
        self._microbatch_positions = check_count("microbatch_positions", microbatch_positions)
        self._state = create_state(model, jax.device_put(params), tx).replace(step=jax.device_put(np.int32(0)))
        self._loss_fn = passes.WeightedLoss.of(model, self._state.params, tokenizer, bucket(1, self._max_length))
        self._next_request_id = 0
        self._context = getattr(getattr(model, "config", None), "context", None)
        self._clear_gradient()

    @property
    def state(self) -> TrainState:
        """The weights, the optimizer's state and the number of optimizer steps."""
        return self._state

    @property
    def grads(self) -> PyTree:
        """The sum of the gradients since the last `optim_step`."""
        return self._grads

    def forward(self, data: Sequence[Datum]) -> ForwardResult:
        """Returns the log-probability of each target, and the loss that `forward_backward` would report."""
        result, _ = self._run(data, self._check(data), self._next_request_id)
        return self._commit(result)

    def forward_backward(self, data: Sequence[Datum]) -> ForwardResult:
        """Adds the gradient of `-sum(weights * logprobs)`. It is a sum: scale the weights to get a mean."""
        items = self._check(data)
        refuse_other_loss_inputs(data)
        result, grads = self._run(data, items, self._next_request_id, self._grads)
        return self._commit(result, grads)

    def forward_backward_custom(self, data: Sequence[Datum], loss_fn: CustomLoss) -> ForwardResult:
        """Adds the gradient of any function of all the log-probabilities, which may couple the data.

        A first pass finds the log-probabilities. A second, weighted by `-dLoss/dlogprobs`, has the loss's gradient by
        the chain rule, so no more than a micro-batch's activations are ever held.

        Args:
            data: Their `weights` count only if `loss_fn` reads them.
            loss_fn: `loss_fn(data, logprobs)` returns a scalar, or a scalar and a dict of scalar metrics. `logprobs`
                has an array for each datum, shaped like its targets. It is called once, under `jax.grad`.
        """
        items = [item._replace(weights=np.zeros_like(item.weights)) for item in self._check(data)]
        first, _ = self._run(data, items, self._next_request_id)
        loss, metrics, slopes = _differentiate(loss_fn, data, first.logprobs)
        for index, (item, slope) in enumerate(zip(items, slopes, strict=True)):
            is_token = self._loss_fn.vocabulary.is_token(item.targets)
            item.weights[...] = np.where(is_token, -slope.reshape(is_token.shape), 0)
            if not np.isfinite(item.weights).all():
                raise InputError(f"data[{index}]: the custom loss has no finite gradient there, so nothing was added.")
        second, grads = self._run(data, items, first.request_ids[-1] + 1, self._grads)
        return self._commit(ForwardResult(first.logprobs, loss, metrics, first.request_ids + second.request_ids), grads)

    def optim_step(self, learning_rate: float | None = None) -> OptimStepResult:
        """Updates the weights with the gradient so far, and clears it. A `learning_rate` holds from this step on."""
        state = self._state if learning_rate is None else _with_learning_rate(self._state, learning_rate)
        if not self._has_gradient:
            logger.warning("optim_step was skipped, as there is no gradient. Call forward_backward first.")
        state, metrics = passes.update(state, self._grads, self._has_gradient)
        result = OptimStepResult(float(metrics["grad_norm"]), bool(metrics["skipped"]), self._next_request_id)
        self._state = state
        self._clear_gradient()
        self._next_request_id += 1
        return result

    def save_state(self, path: storage.PathLike) -> None:
        """Writes weights, optimizer, gradient and request counter to one safetensors file, whole or not at all."""
        save_params(self._stored(), path)

    def load_state(self, path: storage.PathLike) -> None:
        """Goes on from what `save_state` wrote, for the same model and kind of optimizer."""
        stored = load_params(path, like=self._stored())
        self._state = jax.device_put(stored["state"])
        self._grads = jax.device_put(stored["grads"])
        self._has_gradient = bool(stored["has_gradient"])
        self._next_request_id = int(stored["next_request_id"])

    def _clear_gradient(self) -> None:
        self._grads = passes.zeros(self._state.params)
        self._has_gradient = False

    def _stored(self) -> dict[str, PyTree]:
        return {
            "state": self._state,
            "grads": self._grads,
            "has_gradient": self._has_gradient,
            "next_request_id": self._next_request_id,
        }

    def _check(self, data: Sequence[Datum]) -> list[Item]:
        items = check_data(data, self._loss_fn.vocabulary, self._max_length)
        longest = max(len(item.targets) for item in items)
        if isinstance(self._context, int) and longest > self._context:
            logger.warning(
                "A sequence of %d positions is longer than the model's context of %d, beyond which it has not learned. "
                "Cut the sequences, or raise the config's context.",
                longest,
                self._context,
            )
            self._context = None  # once is enough
        return items

    def _run(
        self, data: Sequence[Datum], items: list[Item], first_id: int, grads: PyTree = None
    ) -> tuple[ForwardResult, PyTree]:
        """Runs one pass, which goes backward too if there are `grads` to add to. The client is left as it is."""
        state = self._state.replace(tx=None, opt_state=None)  # so that another optimizer compiles no pass again
        chunks = cut_chunks([item.nbytes for item in items], self._max_chunk_items, self._max_chunk_bytes)
        logprobs: list[Any] = [None] * len(items)
        loss = weight = 0.0
        for chunk in chunks:
            for indices, batch in microbatches(items[chunk], self._microbatch_positions, self._max_length):
                if grads is None:
                    totals = passes.forward(state, batch, self._loss_fn)
                else:
                    grads, totals = passes.backward(state, grads, batch, self._loss_fn)
                totals = jax.device_get(totals)  # waiting here keeps one micro-batch in memory at a time
                loss += float(totals.loss_sum)
                weight += float(totals.weight)
                for row, index in enumerate(chunk.start + index for index in indices):
                    logprobs[index] = _unpad(totals.aux["logprobs"][row], data[index], index)
        if grads is not None and not (math.isfinite(loss) and passes.is_finite(grads)):
            raise RunError(f"The loss ({loss}) or its gradient is not finite, so nothing was added. {_CAUSES}")
        metrics = {"weight": weight, "mean_loss": loss / weight if weight else 0.0}
        return ForwardResult(logprobs, loss, metrics, tuple(range(first_id, first_id + len(chunks)))), grads

    def _commit(self, result: ForwardResult, grads: PyTree = None) -> ForwardResult:
        if grads is not None:
            self._grads = grads
            self._has_gradient = True
        self._next_request_id = result.request_ids[-1] + 1
        return result


def _unpad(row: np.ndarray, datum: Datum, index: int) -> np.ndarray:
    shape = np.shape(datum.loss_fn_inputs["target_tokens"])
    logprobs = row[: shape[0]].reshape(shape).copy()
    if np.isnan(logprobs).any():
        raise RunError(f"data[{index}]: the model gave NaN. {_CAUSES}")
    return logprobs


def _differentiate(
    loss_fn: CustomLoss, data: Sequence[Datum], logprobs: list[np.ndarray]
) -> tuple[float, dict[str, float], list[np.ndarray]]:
    """Returns a custom loss's value, its metrics, and its gradient with respect to each datum's log-probabilities."""

    def with_metrics(logprobs: list[Array]) -> tuple[Array, dict[str, Any]]:
        returned = loss_fn(data, list(logprobs))
        loss, metrics = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, {})
        if not isinstance(metrics, Mapping) or not all(map(_is_scalar, (loss, *metrics.values()))):
            raise InputError(
                "loss_fn must return a scalar, or a scalar and a dict of scalars. "
                f"It returned the shapes {jax.tree.map(np.shape, returned)}."
            )
        return jnp.float32(loss), dict(metrics)

    (loss, metrics), slopes = jax.value_and_grad(with_metrics, has_aux=True)(jax.device_put(logprobs))
    if not math.isfinite(loss):
        raise InputError(f"The custom loss is {float(loss)}, so nothing was added. Make loss_fn finite.")
    return float(loss), {name: float(value) for name, value in metrics.items()}, jax.device_get(slopes)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.ndarray | jax.Array) and np.ndim(value) == 0  # type: ignore[arg-type]


def _with_learning_rate(state: TrainState, learning_rate: float) -> TrainState:
    if not 0 <= learning_rate < math.inf:
        raise InputError(f"learning_rate is {learning_rate}. Give a finite number of at least 0.")
    # An injected schedule is found twice, as a value and as a state, and would overwrite what is set here.
    found = optax.tree.get_all_with_path(state.opt_state, "learning_rate")
    if len(found) != 1:
        raise InputError(
            "The optimizer has no one learning rate to set. Leave learning_rate out, or build the optimizer as "
            "optax.inject_hyperparams(optax.adamw)(learning_rate=1e-3), with a number rather than a schedule."
        )
    ((_, old_rate),) = found
    rate = jax.device_put(np.asarray(learning_rate, old_rate.dtype))
    return state.replace(opt_state=optax.tree.set(state.opt_state, learning_rate=rate))
