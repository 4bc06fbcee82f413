"""A count or a spend: never negative, and often zero or long-tailed. It is learned by the Poisson loss."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import polars as pl
import scipy.special

from jaxdomain.errors import InputError
from jaxdomain.tasks.metrics import by_name, deviance, mae, r2, rmse, total_error
from jaxdomain.tasks.regression import Regression

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Shaped
    from torch import Tensor

KNEE = 100.0
"""The link is exponential well below this many times the mean label, and a straight line well above."""
_LOG_KNEE = math.log(KNEE)
_LEAST_LOGIT = -30.0  # so that no output is zero in float32, where its logarithm would be infinite


class Total(Regression):
    """A label that adds up what happens in a period. It is divided by the mean of the train labels, kept as `std`.

    The Poisson loss is least at the label's expected value, whatever its distribution, so it suits amounts as well as
    counts. Unlike the squared error, it lets a heavy user miss by more than a light one.

    A logit of 0 stands for the mean label. Low logits multiply, as under the usual exponential link, but high ones only
    add, so that a user far beyond the train range does not get an astronomical score.

    >>> Total(task="total").link(np.array([-3.0, 0.0, 3.0, 30.0])).round(2).tolist()
    [0.05, 1.0, 18.3, 2539.48]
    """

    adds_up = True
    metrics = by_name(rmse, mae, r2, total_error)
    valid_metrics = by_name(rmse, loss=deviance)
    stopping_metric = "loss"  # a few heavy users decide the RMSE

    def fit(self, labels: pl.Series, train: pl.Series) -> Self:
        self._refuse_negative(labels)
        return self.replace(std=float(self.truths(train).mean()))

    def encode(self, labels: pl.Series) -> np.ndarray:
        self._refuse_negative(labels)  # a later log may have a refund, whose loss would not be a number
        return super().encode(labels)

    def _refuse_negative(self, labels: pl.Series) -> None:
        values = self.truths(labels)
        if (values < 0).any():
            raise InputError(
                f"A total is never negative, but {np.sum(values < 0):,} of the labels are, down to {values.min():g}. "
                "Correct them, or set labels.task to regression."
            )

    def loss(self, logits: Float[Array, "*B 1"], labels: Shaped[Array, "*B"]) -> Float[Array, "*B"]:
        """Half the deviance, which is zero for an output that equals its label."""
        import jax
        import jax.numpy as jnp
        from jax.scipy.special import xlogy

        outputs = KNEE * jax.nn.softplus(jnp.maximum(logits[..., 0], _LEAST_LOGIT) - _LOG_KNEE)
        return xlogy(labels, labels) - labels * jnp.log(outputs) - labels + outputs

    def torch_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        outputs, labels = self.torch_link(logits[..., 0]), labels.float()
        return labels.xlogy(labels) - labels * outputs.log() - labels + outputs

    def link(self, logits: np.ndarray) -> np.ndarray:
        return KNEE * np.logaddexp(0, np.maximum(logits, _LEAST_LOGIT) - _LOG_KNEE)

    def torch_link(self, logits: Tensor) -> Tensor:
        from torch.nn import functional

        return KNEE * functional.softplus(logits.clamp(min=_LEAST_LOGIT) - _LOG_KNEE)

    def describe(self) -> str:
        return "The labels are counts or amounts, and the score is the expected value, in their unit."

    def fit_linear(
        self, x: np.ndarray, labels: np.ndarray, weights: np.ndarray, penalty: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """It minimises the loss itself, since scikit-learn's Poisson regression knows only the exponential link."""
        from scipy.optimize import minimize

        def cost_and_gradient(params: np.ndarray) -> tuple[float, np.ndarray]:
            kernel, bias = params[:-1], params[-1]
            logits = (x @ kernel.astype(x.dtype)).astype(float) + bias
            outputs = self.link(logits)
            cost = weights @ scipy.special.kl_div(labels, outputs) + penalty * kernel @ kernel / 2
            slopes = KNEE * scipy.special.expit(logits - _LOG_KNEE)
            by_logit = weights * (1 - labels / outputs) * slopes
            return cost, np.append(by_logit.astype(x.dtype) @ x + penalty * kernel, by_logit.sum())

        start = np.zeros(x.shape[1] + 1)
        params = minimize(cost_and_gradient, start, jac=True, method="L-BFGS-B", options={"maxiter": 100}).x
        return params[:-1, None], params[-1:]

    def surprise(self, labels: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> float:
        """The quasi-likelihood of a variance in proportion to the output, with the factor that fits best."""
        return float(np.log(deviance(labels, outputs, weights) + 1e-9) / 2)

    def trees(self, **settings: Any) -> Any:
        # This loss's curvature is in the labels' unit, and so the penalty must be too.
        penalty = settings["l2_regularization"] * self.std
        return super().trees(**settings | {"loss": "poisson", "l2_regularization": penalty})
