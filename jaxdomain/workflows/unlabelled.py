"""The last stage of a run without labels: its forecasts for held-out users, against what they then did."""

from typing import Any

import numpy as np
import polars as pl

from jaxdomain import training
from jaxdomain.errors import InputError
from jaxdomain.evaluation.forecasts import assess_forecasts
from jaxdomain.features.plan import duration
from jaxdomain.judging.reports import facts_of, write_report
from jaxdomain.labels import Examples
from jaxdomain.labels.keyed import Keyed
from jaxdomain.labels.matching import match_log
from jaxdomain.objectives.forecast import horizons
from jaxdomain.saved import SavedModel
from jaxdomain.scoring import answers
from jaxdomain.tables import EventLog
from jaxdomain.tokenizer.unseen import unseen_shares, unseen_warnings
from jaxdomain.workflows.prepare import Prepared

_MAX_CUTOFFS = 5000
_ACTIVE_PERIODS = 3


def evaluate_forecasts(prepared: Prepared, users: np.ndarray, saved: SavedModel, fingerprint: str) -> dict[str, Any]:
    """Writes the report and metrics.json. `users` are those whom pre-training held out."""
    folder, unseen = prepared.results.folder, unseen_shares(prepared.log, saved.tokenizer)
    described = dict(title=folder.name, facts=facts_of(prepared.log, saved, unseen), warnings=unseen_warnings(unseen))
    table = _forecasts(prepared.corpus.log, users, saved)
    metrics = assess_forecasts(table, training.read_log(folder), **described, fingerprint=fingerprint)
    write_report(metrics, folder)
    return metrics


def _forecasts(log: EventLog, users: np.ndarray, saved: SavedModel) -> pl.DataFrame | str:
    """What `assess_forecasts` takes."""
    try:
        answers.check(saved, "forecast")
    except InputError as error:
        return f"There are no forecasts to judge. {error}"
    if not len(users):
        return "No user was held out to judge the forecasts on. Set pretrain.eval_share above 0."
    assert saved.config.transformer.anchoring is not None
    log, ahead = log.only(users), horizons(saved.config.transformer.anchoring)
    if (examples := _cutoffs(log, int(ahead[(len(ahead) - 1) // 2]))) is None:
        return "The held-out users have too little history to judge the forecasts on. Raise pretrain.eval_share."
    (shard,), amount = log.shards(), log.schema.main_amount
    owners, cutoffs = np.repeat(examples.users, len(ahead)), np.repeat(examples.cutoffs, len(ahead))
    lengths = np.tile(ahead, len(examples))
    edges = np.stack([shard.locate(owners, cutoffs + periods * lengths)[1] for periods in (-1, 0, 1)])
    columns = {"user": owners, "horizon": list(map(duration, lengths))}
    columns["last_count"], columns["true_count"] = np.diff(edges, axis=0)
    if amount is not None:
        sums = np.append(0, shard.fields[amount].fill_null(0).cum_sum())
        columns["last_amount"], columns["true_amount"] = np.diff(sums[edges], axis=0)
    table = answers.forecast(saved, log, examples)[:, 3:].hstack(pl.DataFrame(columns))
    known = np.flatnonzero((cutoffs - lengths >= log.start) & (cutoffs + lengths <= log.end))
    return table[known[np.argsort(lengths[known], kind="stable")]]


def _cutoffs(log: EventLog, period: int) -> Examples | None:
    """The starts of the few periods after each in which a user was active: a choice that the future has no part in."""
    (shard,) = log.shards()
    active = np.unique(np.column_stack([shard.owners, shard.times // period]), axis=0)
    following = [np.add(active, (0, later + 1)) for later in range(_ACTIVE_PERIODS)]
    pairs = np.unique(np.concatenate(following), axis=0) * (1, period)
    pairs = pairs[(log.start + period <= pairs[:, 1]) & (pairs[:, 1] + period <= log.end)]
    users, cutoffs = np.random.default_rng(0).permutation(pairs)[:_MAX_CUTOFFS].T
    keyed = Keyed(log.name, log.ids.alias("")[users], cutoffs)
    return match_log(keyed, log, None, labelled=False) if len(users) else None
