"""The objectives of a model with anchors."""

import dataclasses
import datetime
import functools

import jax
import numpy as np
import optax
import polars as pl
import pytest
from flax.training.train_state import TrainState

import jaxdomain as jd
from jaxdomain.batch import BOS, EOS
from jaxdomain.config.durations import DAY, MINUTE
from jaxdomain.config.sizing import Sizing
from jaxdomain.objectives.ahead import outcomes_of, past_of
from jaxdomain.objectives.cutoffs import MAX_BEYOND, cutoffs_at
from jaxdomain.objectives.objective import ObjectiveBatch, Observed
from jaxdomain.objectives.outcomes import COUNT_EDGES, MAX_SHARES, RATIO_EDGES
from jaxdomain.objectives.pretraining import PretrainingModel, make_objectives, objective_loss
from jaxdomain.rows.anchors import Timeline
from jaxdomain.workflows.pretraining import Pretraining, PretrainingData
from tests.synthetic import (
    SCHEMA,
    TOKENS,
    anchored,
    make_events,
    make_labels,
    model_config,
    random_weights,
    stack,
)

ALL = {"next_event": 1, "forecast": 1, "contrastive": 1}
both_layouts = pytest.mark.parametrize("visit", [0, 3 * DAY], ids=["events", "visits"])


def stage_of(model, dataset, objectives):
    config = jd.PretrainConfig(objectives=objectives, eval_share=0)
    return Pretraining(model, PretrainingData.whole(dataset), config, Sizing())


def pretraining(events, visit, labels=None, objectives=ALL):
    """The text has too many pieces for a softmax."""
    events = events.with_columns(shop=pl.col("shop") + " " + (pl.col("size") * 1e6).cast(int).cast(str))
    sizes = TOKENS.replace(text_vocab_size=1100, min_users=1)
    tokenizer = jd.DomainTokenizer.fit(events, SCHEMA, holdout=labels, config=sizes)
    model = jd.DomainTransformerForCausalLM(
        model_config(tokenizer, anchoring=jd.Anchoring(visit=visit), attention="xla")
    )
    dataset = jd.prepare_clm_dataset(events, tokenizer, 16, holdout=labels)
    made = stage_of(model, dataset, objectives)
    assert made.shape.anchoring.has_large_parts
    return made


@both_layouts
def test_rows_hold_every_event_once_and_nothing_past_the_holdout(visit):
    events, labels = make_events(100), make_labels(100)
    held = pl.col("card").is_in(labels.filter(pl.col("split") != "train")["card"].implode())
    hidden = held & (pl.col("date") >= labels["cutoff"].min())
    changed = events.with_columns(
        date=pl.when(hidden).then(pl.col("date") + datetime.timedelta(40)).otherwise("date"),
        amount=pl.when(hidden).then(7.0).otherwise("amount"),
        kind=pl.when(hidden).then(pl.lit("rent")).otherwise("kind"),
    )
    batch, other = (stack(pretraining(each, visit, labels).rows.source) for each in (events, changed))
    assert (batch.events.input_ids[..., 0] > BOS).sum() == len(events.filter(~hidden))
    assert EOS not in batch.events.input_ids
    np.testing.assert_equal(jax.tree.leaves(batch), jax.tree.leaves(other))


def test_a_field_starts_at_its_base_rates_and_is_weighed_by_their_loss():
    events = make_events(100)
    stage = pretraining(events, visit=0)
    anchoring = stage.shape.anchoring
    shares = events["kind"].value_counts(normalize=True)["proportion"].to_numpy()
    place = [anchoring.parts[part].field for part in anchoring.small_parts].index("kind")
    assert anchoring.base_losses[place] == pytest.approx(-shares @ np.log(shares), abs=0.02)

    biases = np.split(stage.params["transformer"]["next_event"]["bias"], np.cumsum(anchoring.small_sizes))
    np.testing.assert_allclose(np.sort(jax.nn.softmax(biases[place]))[-len(shares) :], np.sort(shares), atol=0.01)

    weights = anchoring.loss_weights
    of_ranking = weights.ranking * np.log1p(anchoring.num_others)
    of_fields = np.multiply(weights.small_parts, anchoring.base_losses)
    assert of_ranking + of_fields.sum() == pytest.approx(6)
    assert of_fields[place] * np.sqrt(len(of_fields)) == pytest.approx(of_ranking)


@functools.partial(jax.jit, static_argnums=0)
def outcomes_in_row(anchoring, events, cutoffs):
    events, cutoffs = jax.tree.map(lambda x: x[None], (events, cutoffs))
    outcomes = outcomes_of(anchoring, events, cutoffs, past_of(anchoring, events, cutoffs.anchors))
    return jax.tree.map(lambda x: x[0], outcomes)


@both_layouts
def test_forecast_targets_are_what_followed_and_end_with_what_was_observed(visit):
    rows = pretraining(make_events(100), visit, make_labels(100), {"next_event": 0}).rows.source
    observed, histories = rows.observed, rows.observed.timeline.histories
    anchoring, checked, masked, cut = observed.timeline.anchoring, 0, 0, 0
    (kind,) = anchoring.categories
    kinds = histories.tokens[histories.ends - 1, anchoring.slot(kind)] - anchoring.parts[kind].start
    for index in range(len(rows)):
        row, targets = observed.timeline.row(*rows.plan.pieces(index)), rows[index].targets["forecast"]
        true = jax.device_get(outcomes_in_row(anchoring, row.events, targets))
        cut += targets.beyond.weights.any()
        for anchor, newest in enumerate(targets.anchors.newest):
            user = row.users[newest]
            own = slice(*histories.offsets[user : user + 2])
            times, values = histories.times[own], histories.values[own].astype(float)
            cutoff = row.times[newest] + float(targets.anchors.idle[anchor]) * anchoring.span
            cutoff = round(cutoff / visit) * visit if visit else cutoff
            for horizon, length in enumerate(anchoring.horizons):
                if cutoff + length > observed.ends[user]:
                    masked += 1
                    assert not targets.known[anchor, horizon]
                elif targets.known[anchor, horizon] and row.numbers[newest] >= 0:
                    checked += 1
                    # Events fall on midnights, and float32 may round a cutoff just after one back onto it.
                    start = max(cutoff, row.times[newest] + 1)
                    within = (times >= start) & (times < start + length)
                    assert row.numbers[newest] == own.start + np.sum(times < start) - 1
                    assert true.counts[anchor, horizon] == np.sum(within.sum() >= COUNT_EDGES)
                    assert true.totals.events[anchor, horizon] == within.sum()
                    volume = true.totals.inflow[anchor, horizon] + true.totals.outflow[anchor, horizon]
                    assert volume == pytest.approx(np.expm1(values[within, -1]).sum(), abs=1e-4)
                    seen = row.numbers[: newest + 1][row.users[: newest + 1] == user]
                    past_volume = np.expm1(histories.values[seen[seen >= 0], -1], dtype=float).sum()
                    tenure = start - histories.times[seen[seen >= 0][0]]
                    ratio = volume / ((past_volume + 1) * length / (tenure + length / 2))
                    assert true.ratios[anchor, horizon] == np.sum(ratio >= RATIO_EDGES)
                    shares = np.bincount(kinds[own][within], minlength=MAX_SHARES) / max(within.sum(), 1)
                    np.testing.assert_allclose(true.shares[anchor, horizon, 0], shares, atol=1e-6)
                    amounts = values[within & ~np.isnan(observed_amounts(histories, anchoring)[own]), 0]
                    assert true.present[anchor, horizon, 0] == (len(amounts) > 0)
                    mean = amounts.mean() if len(amounts) else 0
                    assert true.means[anchor, horizon, 0] == pytest.approx(mean, abs=1e-4)
    assert checked > 300 and masked > 30 and cut > 3


def observed_amounts(histories, anchoring):
    """NaN for an event whose amount is missing."""
    part = anchoring.numbers[0][0]
    return np.where(
        histories.tokens[histories.ends - 1, anchoring.slot(part)] == anchoring.parts[part].start, np.nan, 0
    )


def test_targets_are_drawn_anew_in_each_epoch_and_alike_in_each_process():
    rows, again = (pretraining(make_events(100), 0).rows.source for _ in range(2))
    np.testing.assert_equal(jax.tree.leaves(rows.in_epoch(3)[5]), jax.tree.leaves(again.in_epoch(3)[5]))
    for name, targets in rows[5].targets.items():
        assert not np.array_equal(jax.tree.leaves(targets)[0], jax.tree.leaves(rows.in_epoch(1)[5].targets[name])[0])


def gradients(made, objectives, axis_name=None, padding=0, **options):
    shape = made.shape
    model = PretrainingModel(
        shape, make_objectives(shape.anchoring, jd.PretrainConfig(objectives=objectives).objectives, axis_name)
    )
    batch = stack(made.rows.source, range(8))
    params = random_weights(
        PretrainingModel(shape, make_objectives(shape.anchoring, made.config.objectives)).init, batch
    )
    batch = jax.tree.map(lambda x: np.concatenate([x, np.zeros_like(x[:padding])]), batch)
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.sgd(1))
    step = functools.partial(jd.train_step, loss_fn=objective_loss, axis_name=axis_name, **options)
    if axis_name is None:
        return jax.jit(step)(state, batch, jax.random.key(0))[1]
    batch = jax.tree.map(lambda x: x.reshape(4, len(x) // 4, *x.shape[1:]), batch)
    return jax.pmap(step, axis_name, in_axes=(None, 0, None), out_axes=None)(state, batch, jax.random.key(0))[1]


@pytest.mark.slow
def test_devices_and_padding_change_no_loss_and_contrastive_rivals_come_from_all_devices():
    made = pretraining(make_events(100), 3 * DAY)
    whole, spread = gradients(made, ALL), gradients(made, ALL, "devices", padding=4)
    assert {f"objective/{name}" for name in ALL} < whole.keys()
    for name, value in whole.items():
        assert float(spread[name]) == pytest.approx(float(value), rel=1e-3), name


class Constant(jd.Objective):
    def __call__(self, model, encoded, targets, train):
        return np.full(len(targets), 3.0, np.float32), {}


def test_padding_adds_nothing_whatever_loss_an_objective_gives_it():
    made = pretraining(make_events(100), 0)
    events = jax.tree.map(lambda x: np.concatenate([x, np.zeros_like(x)]), stack(made.rows.source, range(2)).events)
    model = PretrainingModel(made.shape, {"constant": Constant()})
    batch = ObjectiveBatch(events, {"constant": np.zeros(4)})
    total, rows, _ = jax.jit(lambda: model.init_with_output(jax.random.key(0), batch)[0])()
    assert (total, rows) == (6, 2)


def test_a_plain_model_refuses_objectives_that_it_cannot_learn():
    corpus, shape = anchored()
    model = jd.DomainTransformerForCausalLM(shape.replace(anchoring=None))
    dataset, config = (
        jd.prepare_clm_dataset(make_events(), corpus.tokenizer),
        jd.PretrainConfig(objectives={"forecast": 2}),
    )
    with pytest.raises(jd.InputError, match="learns `next_event` alone"):
        jd.pretrain_domain_model(model, corpus.tokenizer, dataset, config)


def test_a_very_busy_users_targets_come_from_a_sample_but_count_every_event():
    """The user has an event a minute, and three in ten are refunds of the same size."""
    minutes = np.arange(80 * MAX_BEYOND)
    amounts = np.where(np.random.default_rng(0).random(len(minutes)) < 0.3, -5.0, 5.0)
    events = pl.DataFrame({"card": "a", "date": (minutes * MINUTE).astype("M8[us]"), "amount": amounts})
    tokenizer = jd.DomainTokenizer.fit(events, jd.Schema(user="card", time="date", fields={"amount": "amount"}))
    corpus, shape = anchored(events, length=64, tokenizer=tokenizer)
    observed = Observed.of(Timeline(corpus.histories, shape.anchoring, 64), corpus.holdout, np.zeros(1, int))
    row = observed.timeline.row(np.array([0]), np.array([64]))

    cutoffs = cutoffs_at(observed, row, origins=np.array([10]), times=np.array([10 * MINUTE]))
    totals = outcomes_in_row(shape.anchoring, row.events, cutoffs).totals
    (counts,), (inflows,), (outflows,) = jax.device_get(totals)
    assert cutoffs.known.all() and counts.max() > 16 * MAX_BEYOND
    np.testing.assert_allclose(inflows + outflows, counts, rtol=1e-3)
    assert counts.tolist() == [horizon // MINUTE for horizon in shape.anchoring.horizons]
    assert outflows[-1] / counts[-1] == pytest.approx(0.3, abs=0.04)


def test_a_huge_amount_spoils_no_later_total():
    amounts = np.where(np.arange(60) == 5, 1e9, 1 + np.arange(60) / 1e5)
    events = pl.DataFrame({"card": "a", "date": (np.arange(60) * DAY).astype("M8[us]"), "amount": amounts})
    tokenizer = jd.DomainTokenizer.fit(events, jd.Schema(user="card", time="date", fields={"amount": "amount"}))
    corpus, shape = anchored(events, length=64, tokenizer=tokenizer)
    observed = Observed.of(Timeline(corpus.histories, shape.anchoring, 64), corpus.holdout, np.zeros(1, int))
    row = observed.timeline.row(np.array([0]), np.array([61]))

    cutoffs = cutoffs_at(observed, row, origins=np.array([2, 20]), times=np.array([2, 20]) * DAY)
    totals = outcomes_in_row(shape.anchoring, row.events, cutoffs).totals
    assert totals.inflow[0, -1] > 1e8
    np.testing.assert_allclose(totals.inflow[1], totals.events[1], rtol=1e-3)


@pytest.mark.parametrize("field", ["number", "category", "text"])
def test_a_log_of_one_field_and_no_time_tokens_has_finite_losses(field):
    events = make_events().select("card", "date", x="size" if field == "number" else "shop")
    sizes = jd.TokenizerConfig(gap=False, calendar=())
    tokenizer = jd.DomainTokenizer.fit(events, jd.Schema(user="card", time="date", fields={"x": field}), config=sizes)
    model = jd.DomainTransformerForCausalLM(model_config(tokenizer, anchoring=jd.Anchoring(visit=DAY), attention="xla"))
    stage = stage_of(model, jd.prepare_clm_dataset(events, tokenizer, 4), ALL)
    batch = stack(stage.rows, range(2))
    params = random_weights(stage.module.init, batch)
    assert 0 < jax.jit(lambda: objective_loss(params, stage.module.apply, batch, None)[0])() < np.inf


def test_one_stray_time_does_not_extend_what_was_observed():
    corpus, shape = anchored(make_events(200))
    times = corpus.histories.times.copy()
    times[-1] += 80 * 365 * DAY
    timeline = Timeline(dataclasses.replace(corpus.histories, times=times), shape.anchoring, shape.context)
    assert Observed.of(timeline, corpus.holdout, np.arange(200)).ends.max() == times[:-1].max()
