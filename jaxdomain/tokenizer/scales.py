"""Numbers and amounts as continuous values, which keep the order and the extremes that bins lose."""

from typing import Self

import numpy as np
import polars as pl
import scipy.special

from jaxdomain.record import Record
from jaxdomain.schema import Schema
from jaxdomain.tables import Shard
from jaxdomain.tokenizer.encoders import column_of

_MAX_SCORE = 3.5
_LEVELS = scipy.special.ndtr(np.linspace(-_MAX_SCORE, _MAX_SCORE, 29))


class Scale(Record):
    """A piecewise linear map from a field's quantiles to the normal distribution's, flat beyond its ends."""

    knots: tuple[float, ...] = (1.0,)
    scores: tuple[float, ...] = (0.0,)

    @classmethod
    def fit(cls, counts: pl.DataFrame) -> Self:
        """From the `count` of each `value`. Tied values take the middle of their ranks."""
        if counts.is_empty():
            return cls()
        values, weights = counts.sort("value").select("value", "count").to_numpy().T
        ends, shares = np.cumsum(weights) / weights.sum(), weights / weights.sum()
        knots = np.unique(ends.searchsorted(_LEVELS))
        scores = scipy.special.ndtri((ends - shares / 2)[knots]).clip(-_MAX_SCORE, _MAX_SCORE)
        return cls(knots=(values[knots] + 0.0).tolist(), scores=scores.round(4).tolist())

    @property
    def median(self) -> float:
        return float(np.interp(0, self.scores, self.knots))

    def encode(self, values: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(values), 0, np.interp(values, self.knots, self.scores))


class Scales(Record):
    """The scale of each numeric field or, where it is `per` a category, of each category."""

    fields: dict[str, Scale | dict[str, Scale]]

    def encode(self, shard: Shard, schema: Schema) -> np.ndarray:
        """float16 [N, V]: each field's score, 0 where it is missing, and last the event's volume.

        The volume is log(1 + size), where the size is the first amount's magnitude in medians, or 1 without an amount.
        """
        encoded, sizes = np.zeros((len(shard.times), len(self.fields) + 1), np.float16), None
        for column, (name, scale) in enumerate(self.fields.items()):
            field = schema.fields[name]
            values = shard.columns.rounded(name, magnitude=field.type == "amount")
            if isinstance(scale, Scale):
                encoded[:, column] = scale.encode(values)
                if field.type == "amount" and sizes is None:
                    sizes = np.fmax(values, 0) / scale.median
                continue
            units = column_of(shard, str(field.per)).to_frame("unit").with_row_index()
            for (unit,), rows in units.partition_by("unit", as_dict=True).items():
                if unit in scale:
                    encoded[rows["index"], column] = scale[unit].encode(values[rows["index"]])
        encoded[:, -1] = np.log1p(np.minimum(1 if sizes is None else sizes, 1e9))
        return encoded
