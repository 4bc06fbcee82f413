"""Rows on which to go on pre-training in PyTorch, as a map-style dataset."""

import numpy as np
import torch

from jaxdomain.errors import InputError
from jaxdomain.histories import Pieces
from jaxdomain.labels import Holdout
from jaxdomain.objectives.cutoffs import Cutoffs, draw_cutoffs
from jaxdomain.objectives.observed import Observed
from jaxdomain.rows.anchors import Timeline
from jaxdomain.rows.sharing import first_fit
from jaxdomain.saved import SavedModel
from jaxdomain.tables import EventLog


class PretrainingDataset:
    """Every event that is not held out, once, in packed rows. An item is what `pretraining_loss` takes of one row.

    The targets are drawn anew whenever an item is read, from PyTorch's random numbers.
    """

    def __init__(self, saved: SavedModel, log: EventLog, holdout: Holdout) -> None:
        shape = saved.config.transformer
        self._has_forecast = "objectives_forecast" in saved.params
        self._rows: list[tuple[Observed, Pieces]] = []
        for shard in log.shards():
            if len(holdout.apply(shard).times):
                timeline = Timeline(saved.tokenizer.encode_shard(shard), shape.default_kind, shape.context)
                users = np.arange(shard.num_users)
                observed = Observed.of(timeline, Holdout(holdout.limits[shard.first_user + users]), users)
                self._rows += [(observed, pieces) for pieces in _packed(observed)]
        if not self._rows:
            raise InputError(f"All events of {log.name} are held out, so there is nothing to pre-train on.")

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        observed, pieces = self._rows[index]
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        row = observed.timeline.row(*pieces)
        item = row.events._asdict()
        others = observed.draw(rng, observed.timeline.anchoring.num_others)
        item["others"] = observed.timeline.histories.tokens[others.entries]
        if self._has_forecast:
            item |= _flat(draw_cutoffs(observed, row, rng))
        return {name: x.astype(np.int64) if x.dtype.kind in "iu" else x for name, x in item.items()}


def _packed(observed: Observed) -> list[Pieces]:
    timeline = observed.timeline
    starts, lengths = observed.pieces()
    sizes = zip(lengths.tolist(), timeline.positions_in(starts, starts + lengths).tolist(), strict=True)
    return [Pieces(starts[row], lengths[row]) for row in first_fit(sizes, (timeline.capacity, timeline.length))]


def _flat(cutoffs: Cutoffs) -> dict[str, np.ndarray]:
    """One array a key, so that a batch can be moved to a device as any other is."""
    arrays = cutoffs._asdict()
    arrays |= arrays.pop("anchors")._asdict()
    arrays |= {f"beyond_{name}": values for name, values in arrays.pop("beyond")._asdict().items()}
    return {f"forecast_{name}": values for name, values in arrays.items()}
