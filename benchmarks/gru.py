"""A GRU that learns a log's labels directly, as an opponent. It shares no code with the model that it opposes."""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

WIDTH, LENGTH, STRIDE = 64, 128, 64
BATCH_SIZE, MAX_EPOCHS, LEAST_EPOCH, PATIENCE = 32, 30, 60, 3
LEAST_EVENTS = 5  # for a value to get an embedding of its own


class Windows(NamedTuple):
    """Stretches of histories, and where each example is read out of one."""

    ids: Tensor
    numbers: Tensor
    window: np.ndarray
    """For each example, which stretch it is in."""
    place: Tensor
    """For each example, how many events of that stretch it has seen."""
    idle: Tensor
    """For each example, the logarithm of the hours since its newest event."""


class Network(nn.Module):
    def __init__(self, num_ids: int, num_numbers: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(num_ids, WIDTH)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.numbers = nn.Linear(num_numbers, WIDTH)
        self.dropout = nn.Dropout(0.2)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.head = nn.Sequential(nn.Linear(WIDTH + 1, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def forward(self, data: Windows, examples: np.ndarray) -> Tensor:
        windows, rows = np.unique(data.window[examples], return_inverse=True)
        x = self.dropout(self.embed(data.ids[windows]).sum(dim=2)) + self.numbers(data.numbers[windows])
        states = nn.functional.pad(self.gru(x)[0], (0, 0, 1, 0))  # the first is that of an empty history
        state = self.dropout(states[rows, data.place[examples]])
        return self.head(torch.hstack([state, data.idle[examples, None]]))[:, 0]


def scores(events: pl.DataFrame, fields: Mapping[str, bool], examples: pl.DataFrame) -> np.ndarray:
    """Each example's chance or, for a count, its expected value, after the epoch that is best on valid.

    `events` has `user`, `time` and the `fields`, which say whether each is numeric. `examples` has `user`, `cutoff`,
    `label` and `split`. The rate is halved after each epoch that brings no gain.
    """
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    data = _windows(events, fields, examples)
    labels = torch.tensor(examples["label"].cast(pl.Float32).to_numpy())
    is_binary = labels.max() <= 1
    loss_of = nn.BCEWithLogitsLoss() if is_binary else nn.PoissonNLLLoss()
    train, valid = (np.flatnonzero(examples["split"] == split) for split in ("train", "valid"))
    network = Network(int(data.ids.max()) + 1, data.numbers.shape[-1])
    optimizer = torch.optim.AdamW(network.parameters(), lr=4e-3, weight_decay=0.05)

    @torch.no_grad()
    def logits_of(some: np.ndarray) -> Tensor:
        logits = torch.zeros(len(labels))
        for batch in _batches(data, some, rng):
            logits[batch] = network.eval()(data, batch)
        return logits[some]

    best_loss, best_weights, misses = np.inf, network.state_dict(), 0
    for _ in range(MAX_EPOCHS):
        batches = _batches(data, train, rng)
        while len(batches) < LEAST_EPOCH:
            batches += _batches(data, train, rng)
        for batch in batches:
            optimizer.zero_grad()
            loss_of(network.train()(data, batch), labels[batch]).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
        loss = float(loss_of(logits_of(valid), labels[valid]))
        if loss < best_loss:
            best_loss, best_weights = loss, copy.deepcopy(network.state_dict())
            continue
        misses += 1
        if misses == PATIENCE:
            break
        optimizer.param_groups[0]["lr"] /= 2

    network.load_state_dict(best_weights)
    logits = logits_of(np.arange(len(labels)))
    return (logits.sigmoid() if is_binary else logits.exp()).numpy()


def _batches(data: Windows, examples: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """The examples of `BATCH_SIZE` random windows at a time."""
    windows, rows = np.unique(data.window[examples], return_inverse=True)
    batches = rng.permutation(len(windows))[rows] // BATCH_SIZE
    return np.split(examples[np.argsort(batches)], np.cumsum(np.bincount(batches))[:-1])


def _windows(events: pl.DataFrame, fields: Mapping[str, bool], examples: pl.DataFrame) -> Windows:
    events = events.sort("user", "time", maintain_order=True)
    events = events.with_columns(row=pl.int_range(pl.len()), count=pl.int_range(1, pl.len() + 1).over("user"))
    newest = (
        examples.select("user", pl.col("cutoff").cast(events["time"].dtype))
        .with_row_index()
        .sort("cutoff")
        .join_asof(
            events.select("user", "time", "row", "count").sort("time", maintain_order=True),
            left_on="cutoff",
            right_on="time",
            by="user",
            allow_exact_matches=False,
            check_sortedness=False,
        )
        .sort("index")
    )
    counts, rows = (newest[name].fill_null(0).to_numpy() for name in ("count", "row"))
    skipped = np.ceil((counts - LENGTH).clip(0) / STRIDE).astype(int) * STRIDE
    places = counts - skipped
    starts, window = np.unique(np.where(counts, rows + 1 - places, 0), return_inverse=True)
    taken = np.minimum(starts[:, None] + np.arange(LENGTH), len(events) - 1)  # what follows an example is never read

    ids, numbers = _encoded(events, fields)
    idle = newest.select(_log_hours(pl.col("cutoff") - pl.col("time"))).to_numpy()[:, 0]
    return Windows(ids[taken], numbers[taken], window, torch.tensor(places), torch.tensor(idle))


def _encoded(events: pl.DataFrame, fields: Mapping[str, bool]) -> tuple[Tensor, Tensor]:
    """Each event's ids, and its numbers: the gap, each value's rank, and whether a field is missing or repeated."""
    numbers = [_log_hours(pl.col("time").diff().over("user"))]
    ids = [pl.lit(0)]
    num_ids = 1
    for name, is_numeric in fields.items():
        column = pl.col(name)
        if is_numeric:
            numbers += [(column.rank() / column.count() * 2 - 1).fill_null(0), column.is_null()]
            continue
        own_ids = pl.when(pl.len().over(name) >= LEAST_EVENTS).then(column).rank("dense").fill_null(0)
        ids.append(num_ids + own_ids)
        num_ids += events.select(own_ids.max()).item() + 1
        numbers.append(column.eq_missing(column.shift().over("user")))

    def table(columns: list[pl.Expr], dtype: type[pl.DataType]) -> Tensor:
        named = events.with_columns(each.cast(dtype).alias(f"#{place}") for place, each in enumerate(columns))
        return torch.tensor(named.select(r"^#\d+$").to_numpy())

    return table(ids, pl.Int64), table(numbers, pl.Float32)


def _log_hours(duration: pl.Expr) -> pl.Expr:
    return ((duration.dt.total_seconds() / 3600).log1p() / 4).fill_null(0).cast(pl.Float32)
