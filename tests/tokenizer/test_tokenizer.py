import collections
import datetime

import numpy as np
import polars as pl
import pytest

import jaxdomain as jd
from jaxdomain.batch import BOS, EOS, PAD, SEP
from jaxdomain.tokenizer.unseen import unseen_shares, unseen_warnings
from tests.synthetic import CUTOFFS, SCHEMA, START, TOKENS, fit_tokenizer, make_events, make_labels

both_layouts = pytest.mark.parametrize("layout", ["event", "flat"])


def one_field(kind, values, *, users=None, layout="event", **config):
    """A tokenizer of the field `x` alone, and a function from values to their tokens."""

    def frame(values, users=None):
        return pl.DataFrame({"user": users or [0] * len(values), "time": [START] * len(values), "x": values})

    schema = jd.Schema(user="user", time="time", fields={"x": kind})
    config = jd.TokenizerConfig(gap=False, **config)
    tokenizer = jd.DomainTokenizer.fit(frame(values, users), schema, layout=layout, config=config)

    def spell(values):
        return [token for token in tokenizer.decode(tokenizer.encode(frame(values))[0]) if token.startswith("[x")]

    return tokenizer, spell


def test_an_amount_is_a_sign_and_one_of_21_bins_of_magnitude():
    tokenizer, spell = one_field("amount", [float(value) for value in range(1, 2101)])
    assert sum(token.startswith("[x=") for token in tokenizer.tokens) == 21
    assert spell([150.0]) == ["[x:sign=+]", "[x=101..201]"]
    assert spell([-150.0]) == ["[x:sign=-]", "[x=101..201]"]
    assert spell([0.0, 1e12]) == ["[x:sign=0]", "[x=..101]", "[x:sign=+]", "[x=2001..]"]
    assert spell([None, 1.0])[:2] == ["[x:sign=missing]", "[x:missing]"]


def test_a_very_common_number_does_not_swallow_the_rare_ones():
    _, spell = one_field("number", [-1.0] + [0.0] * 98 + [5.0])
    assert len(set(spell([-1.0, 0.0, 5.0]))) == 3


def test_a_number_per_category_is_binned_on_that_categorys_scale():
    tokenizer = fit_tokenizer()
    history = [{"date": START, "amount": 1, "shop": "x", "kind": kind, "size": 2} for kind in ("food", "rent", "new")]
    food, rent, new = (token for token in tokenizer.decode(tokenizer.encode([history])[0]) if token.startswith("[size"))
    assert food.startswith("[size=food:") and food.endswith("..]")
    assert rent.startswith("[size=rent:..")
    assert new == "[size:unseen]"


def test_a_category_needs_enough_distinct_users():
    _, spell = one_field("category", ["private"] * 100 + ["common"] * 6, users=[0] * 100 + [0, 1, 2, 3, 4, 5])
    assert spell(["private", "common", None]) == ["[x:unseen]", "[x=common]", "[x:missing]"]


@pytest.mark.parametrize("shard_events", [4, 1000])
def test_a_piece_of_text_needs_enough_distinct_users(shard_events):
    rows = [(user, f"salary {user}") for user in range(12)]
    rows += [(0, f"to Zoë Quixby {month}") for month in range(9)]
    rows += [(user, f"rent Vanterpool {month}") for user in (1, 2) for month in range(9)]
    rows += [(user, f"{user} gymnasium") for user in (3, 7, 11)]
    events = pl.DataFrame(rows, ["user", "x"], orient="row").with_columns(time=START)
    schema = jd.Schema(user="user", time="time", fields={"x": "text"})
    tokenizer = jd.DomainTokenizer.fit(jd.read_events(events, schema, shard_events=shard_events), schema)
    assert {"[x=▁salary]", "[x=▁gymnasium]"} <= set(tokenizer.tokens)
    assert not [token for token in tokenizer.tokens if any(part in token for part in ("Zo", "Qu", "Va", "oo"))]
    spelled = tokenizer.decode(tokenizer.encode([[{"time": START, "x": "Quixby"}]])[0])
    assert "[x=Q]" in spelled


@both_layouts
def test_text_that_spells_a_special_token_stays_text(layout):
    tokenizer, _ = one_field("text", ["[EOS]", "[SEP] [PAD]"] * 5, layout=layout, text_slots=16)
    ids = tokenizer.encode([[{"time": START, "x": "[EOS][BOS][x:missing]"}]])[0].ravel()
    assert EOS not in ids and (ids == BOS).sum() == 1
    assert "[x:missing]" not in tokenizer.decode(ids)


def test_pieces_are_spelled_as_their_text():
    _, spell = one_field("text", ["café au lait"] * 3)
    assert spell(["café au lait"]) == ["[x=▁café]", "[x=▁au]", "[x=▁lait]"]


def test_no_two_tokens_are_spelled_alike():
    fields = {"a": "category", "a=b": "category", "@gap": "category", "^a.*$": "category", "*": "text"}
    values = ["b=c", "c", "missing", "0", '"c"', "]"]
    events = pl.DataFrame({"user": 0, "time": START, **dict.fromkeys(fields, values)})
    tokens = jd.DomainTokenizer.fit(events, jd.Schema(user="user", time="time", fields=fields)).tokens
    assert len(set(tokens)) == len(tokens)


def test_gaps_and_calendar_parts():
    times = ["2024-02-29 23:00", "2024-02-29 23:00", "2024-03-01 02:00", "2024-03-09 02:00"]
    history = [{"time": time, "x": 1} for time in times]
    tokenizer = jd.DomainTokenizer.fit([history], jd.Schema(user="user", time="time", fields={"x": "number"}))
    events = [tokenizer.decode(ids)[:5] for ids in tokenizer.encode([history])[0][1:]]
    assert [event[0] for event in events] == ["[@gap:first]", "[@gap=0]", "[@gap=2h..4h]", "[@gap=7d..10d]"]
    assert events[0][1:] == ["[@month=Feb]", "[@day=29]", "[@weekday=Thu]", "[@hour=23]"]


def test_the_layouts_hold_the_same_tokens_and_overflow_is_counted():
    event, flat, events = fit_tokenizer("event"), fit_tokenizer("flat"), make_events()
    assert event.tokens == flat.tokens
    text = next(part for part in flat.parts if part.field == "shop")
    too_long = 0
    for packed, run in zip(event.encode(events), flat.encode(events), strict=True):
        assert packed[0, 0] == run[0, 0] == BOS
        runs = np.split(run[1:, 0], np.flatnonzero(run[1:, 0] == SEP) + 1)[:-1]
        for position, tokens in zip(packed[1:], runs, strict=True):
            extra = np.flatnonzero((tokens >= text.start) & (tokens < text.stop))[text.slots :]
            too_long += len(extra) > 0
            np.testing.assert_array_equal(position[position != PAD], np.delete(tokens, extra)[:-1])
    overflow = collections.Counter()
    event.encode_shard(next(jd.read_events(events, SCHEMA).shards()), overflow)
    assert overflow["shop"] == too_long > 0


@both_layouts
def test_fitting_ignores_shards_and_events_that_held_out_examples_may_not_see(layout):
    events, labels = make_events(), make_labels()
    later = make_events(seed=1).filter(pl.col("card").is_in(labels.filter(split="test")["card"].implode()))
    later = later.with_columns(date=pl.lit(CUTOFFS[0]), amount=pl.lit(1e6), kind=pl.lit("new"), shop=pl.lit("zzzz"))
    more = jd.read_events(pl.concat([events, later]), SCHEMA, shard_events=50)
    assert fit_tokenizer(layout, more, holdout=labels) == fit_tokenizer(layout, events, holdout=labels)
    earlier = later.with_columns(pl.col("date") - datetime.timedelta(seconds=1))
    assert fit_tokenizer(layout, pl.concat([events, earlier]), holdout=labels) != fit_tokenizer(layout, holdout=labels)


@both_layouts
def test_a_saved_tokenizer_gives_the_same_ids(layout, tmp_path):
    tokenizer = fit_tokenizer(layout)
    tokenizer.save(tmp_path / "tokenizer")
    loaded = jd.DomainTokenizer.load(tmp_path / "tokenizer")
    assert loaded.tokens == tokenizer.tokens
    for before, after in zip(tokenizer.encode(make_events(seed=3)), loaded.encode(make_events(seed=3)), strict=True):
        np.testing.assert_array_equal(before, after)


@both_layouts
def test_fields_with_no_values_at_all_are_missing(layout):
    events = make_events().with_columns(pl.lit(None, pl.String).alias(name) for name in SCHEMA.fields)
    tokenizer = jd.DomainTokenizer.fit(events, SCHEMA, layout=layout, config=TOKENS)
    assert {f"[{name}:missing]" for name in SCHEMA.fields} <= set(tokenizer.decode(tokenizer.encode(events)[0]))
    assert "[kind:unseen]" in tokenizer.decode(tokenizer.encode(make_events())[0])


def test_a_catalogue_keeps_its_values_and_the_share_of_unseen_ones_is_told():
    """Three users have each of 70,000 items, and three more have 90,000 of their own."""
    items = np.concatenate([np.tile(np.arange(70_000), 3), np.arange(70_000, 160_000)])
    events = pl.DataFrame({"user": np.repeat(range(6), [70_000] * 3 + [30_000] * 3), "time": START, "item": items})
    log = jd.read_events(events, jd.Schema(user="user", time="time", fields={"item": "category"}))
    tokenizer = jd.DomainTokenizer.fit(log, log.schema)
    assert tokenizer.encode(log)[0].max() > 70_000
    assert unseen_shares(log, tokenizer) == {"item": 0.3}
    assert "30% of the values of 'item' are unseen" in unseen_warnings({"item": 0.3})[0] and not unseen_warnings(
        {"item": 0.1}
    )


def test_values_keep_the_order_within_each_unit_and_leave_the_fingerprint_alone():
    tokenizer, log = fit_tokenizer(), jd.read_events(make_events(), SCHEMA)
    shard = next(log.shards())
    values = jd.DomainTokenizer.from_json(tokenizer.to_json()).encode_shard(shard).values.astype(float)
    for kind in ("food", "rent"):
        rows = (shard.fields["kind"] == kind).to_numpy()
        scores = values[rows, 1][shard.fields["size"].to_numpy()[rows].argsort()]
        assert (np.diff(scores) >= 0).all() and abs(scores.mean()) < 0.1 and 0.9 < scores.std() < 1.1
    plain = jd.DomainTokenizer.fit(log, SCHEMA, config=TOKENS.replace(values=False))
    assert plain.encode_shard(shard).values is None and plain.fingerprint() == tokenizer.fingerprint()
