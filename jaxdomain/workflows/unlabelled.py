"""The last stage of a run without labels: its forecasts and rankings for held-out users, against what they did."""

from typing import Any

import numpy as np
import polars as pl

from jaxdomain import training
from jaxdomain.errors import InputError
from jaxdomain.evaluation import RunDescription
from jaxdomain.evaluation.forecasts import assess_forecasts, without_forecasts
from jaxdomain.evaluation.rankings import assess_rankings
from jaxdomain.evaluation.report import plain
from jaxdomain.features.plan import duration
from jaxdomain.judging.reports import facts_of, write_report
from jaxdomain.labels import Examples
from jaxdomain.labels.matching import match_users
from jaxdomain.labels.table import ExampleTable
from jaxdomain.saved import SavedModel
from jaxdomain.scoring.jax_backend import JaxBackend
from jaxdomain.scoring.predictor import Predictor
from jaxdomain.scoring.pretrained import Forecasts
from jaxdomain.tables import EventLog
from jaxdomain.tokenizer.unseen import unseen_shares, unseen_warnings
from jaxdomain.workflows.next_events import rank_next_events
from jaxdomain.workflows.quick import mark_as_quick
from jaxdomain.workflows.run_data import Prepared

_MAX_CUTOFFS = 5000
_ACTIVE_PERIODS = 3


def evaluate_forecasts(prepared: Prepared, users: np.ndarray, saved: SavedModel, fingerprint: str) -> dict[str, Any]:
    """Writes the report and metrics.json. `users` are those whom pre-training held out."""
    folder = prepared.results.folder
    unseen = unseen_shares(prepared.log, saved.tokenizer)
    run = RunDescription(
        title=folder.name,
        facts=facts_of(prepared.log, saved, unseen),
        warnings=unseen_warnings(unseen),
        history=training.read_log(folder),
    )
    if len(users):
        predictor = Predictor(saved, JaxBackend.of(saved))
        log = prepared.corpora.first.log.only(users)
        metrics = _assess(predictor, log, run)
        if ranks := rank_next_events(predictor, log):
            metrics["ranking"] = plain(assess_rankings(ranks))
    else:
        metrics = without_forecasts("No user was held out to judge the model on. Set pretrain.eval_share above 0.", run)
    metrics["fingerprint"] = fingerprint
    if prepared.spec.is_quick:
        mark_as_quick(metrics)
    write_report(metrics, folder)
    return metrics


def _assess(predictor: Predictor, log: EventLog, run: RunDescription) -> dict[str, Any]:
    saved = predictor.saved
    try:
        Forecasts().check_model(saved)
    except InputError as error:
        return without_forecasts(f"There are no forecasts to judge. {error}", run)
    ahead = np.array(saved.config.transformer.kind.horizons)
    examples = _examples(log, period=int(ahead[(len(ahead) - 1) // 2]))
    if examples is None:
        reason = "The held-out users have too little history to judge the forecasts on. Raise pretrain.eval_share."
        return without_forecasts(reason, run)
    forecasts = Forecasts().make(predictor, log, examples).table.select("^(p_any|count|amount)$")
    return assess_forecasts(_beside_outcomes(forecasts, log, examples, ahead), run)


def _examples(log: EventLog, period: int) -> Examples | None:
    """The starts of the few periods after each in which a user was active: a choice that the future has no part in."""
    (shard,) = log.shards()
    active = pl.DataFrame({"user": shard.owners, "period": shard.times // period}).unique()
    following = active.join(pl.DataFrame({"later": np.arange(1, _ACTIVE_PERIODS + 1)}), how="cross")
    pairs = following.select("user", cutoff=(pl.col("period") + pl.col("later")) * period).unique()
    pairs = pairs.filter(pl.col("cutoff").is_between(log.start + period, log.end - period)).sort("user", "cutoff")
    if pairs.is_empty():
        return None
    pairs = pairs[np.random.default_rng(0).permutation(len(pairs))[:_MAX_CUTOFFS]]
    table = ExampleTable(log.name, log.ids.alias("")[pairs["user"]], pairs["cutoff"].to_numpy())
    return match_users(table, log)


def _beside_outcomes(forecasts: pl.DataFrame, log: EventLog, examples: Examples, ahead: np.ndarray) -> pl.DataFrame:
    """Adds what each user did in the horizon after the cutoff and before it, and keeps the rows where both are known.

    `forecasts` has a row for each example and each horizon in `ahead`. The result has the shortest horizon first.
    """
    (shard,) = log.shards()
    users = np.repeat(examples.users, len(ahead))
    cutoffs = np.repeat(examples.cutoffs, len(ahead))
    lengths = np.tile(ahead, len(examples))
    _, before = shard.locate(users, cutoffs - lengths)
    _, now = shard.locate(users, cutoffs)
    _, after = shard.locate(users, cutoffs + lengths)

    outcomes = {"last_count": now - before, "true_count": after - now}
    if log.schema.main_amount is not None:
        sums = np.append(0, shard.fields[log.schema.main_amount].fill_null(0).cum_sum())
        outcomes |= {"last_amount": sums[now] - sums[before], "true_amount": sums[after] - sums[now]}
    table = forecasts.hstack(pl.DataFrame({"user": users, "horizon": list(map(duration, lengths)), **outcomes}))
    known = np.flatnonzero((cutoffs - lengths >= log.start) & (cutoffs + lengths <= log.end))
    return table[known[np.argsort(lengths[known], kind="stable")]]
