"""Tiny models to export. They have random weights, which cost no compiling."""

import dataclasses
import datetime
import functools
import logging
import sys
import types

import numpy as np
import polars as pl
import pytest
from huggingface_hub import constants

import jaxdomain as jd
from jaxdomain.catalogue.stock import Catalogue, Sample
from jaxdomain.config.durations import DAY
from jaxdomain.converting import export_to_torch
from jaxdomain.objectives.observed import Observed
from jaxdomain.objectives.pretraining import PretrainingModel, make_objectives
from jaxdomain.objectives.rows import ObjectiveRows
from jaxdomain.rows.anchors import Timeline
from jaxdomain.saved import SavedConfig, SavedModel
from jaxdomain.scoring.jax_backend import JaxBackend
from jaxdomain.seen import Seen
from jaxdomain.workflows.shaping import configure
from tests.synthetic import random_weights, stack

SCHEMA = jd.Schema(
    user="card",
    time="date",
    fields={"net amount": "amount", "shop": "category", "note": "text", "size": {"type": "number", "per": "shop"}},
)
SHOPS = ["corner shop", "[BOS]", 'a]"b', "Café 東京", "two\nlines", " x ", None]
NOTES = ["tea", "tea and a bun", "[SEP] rent [shop=x]", "ünïcode", None]
HEAD = jd.HeadConfig(num_members=3, plr_frequencies=3, cross_layers=2, cross_rank=2, deep_sizes=(6, 5), mlp_size=7)
SHAPES = {"binary": ("event", "rope"), "multiclass": ("flat", "rope"), "regression": ("event", "none")}
SHAPES["total"] = SHAPES["regression"]  # so that JAX compiles nothing more for it
ANCHORED = {"visits": ("binary", 7 * DAY), "events": ("multiclass", 0)}
LENGTHS = {"event": 8, "flat": 32}
START = datetime.datetime(2024, 1, 1)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)


@pytest.fixture(scope="session")
def events():
    """User n has n events, so some histories are padded and others are cut."""
    rng = np.random.default_rng(0)
    rows = [
        {
            "card": f"u{user}",
            "date": START + datetime.timedelta(days=int(rng.integers(60))),
            "net amount": float(rng.normal(20, 30)),
            "shop": SHOPS[rng.integers(len(SHOPS))],
            "note": NOTES[rng.integers(len(NOTES))],
            "size": user % 7 + float(rng.random()),
        }
        for user in range(24)
        for _ in range(user)
    ]
    return pl.DataFrame(rows)


@pytest.fixture(scope="session")
def labels():
    """By task. Two examples a user, of which u0 has no events at all."""
    rng, index = np.random.default_rng(1), np.arange(48)
    table = pl.DataFrame(
        {
            "card": [f"u{user}" for user in index // 2],
            "cutoff": [START + datetime.timedelta(days=days) for days in (20, 70)] * 24,
            "split": np.array(["train", "train", "valid", "test"])[index // 2 % 4],
            "age": pl.Series(np.where(index % 5, rng.normal(40, 9, 48), np.nan)).fill_nan(None),
            "region": rng.choice(["north", "south", "east"], 48),
        }
    )
    values = {"binary": index % 2, "multiclass": np.array(list("abc"))[index % 3], "regression": rng.normal(5, 2, 48)}
    values["total"] = index % 5 * 0.75
    values |= {name: values[task] for name, (task, _) in ANCHORED.items()}
    return {task: table.with_columns(label=pl.Series(each)) for task, each in values.items()}


@pytest.fixture(scope="session")
def untrained(events, labels):
    """By task, a fine-tuned model and its dataset. Only the binary ones have history summaries."""
    sizes = jd.TokenizerConfig(num_bins=4, text_vocab_size=270, text_slots=3, calendar=("weekday",))
    fitted = jd.DomainTokenizer.fit(events, SCHEMA, config=sizes)
    fitted = dataclasses.replace(fitted, seen=Seen())  # these tests judge nothing, so it may have seen every event

    @functools.cache
    def make(name):
        task, visit = ANCHORED.get(name, (name, None))
        layout, positions = SHAPES["binary" if name in ANCHORED else task]
        tokenizer = dataclasses.replace(fitted, layout=layout)
        dataset = jd.prepare_finetune_dataset(
            events, labels[task], tokenizer, max_length=LENGTHS[layout], task=task, summaries=task == "binary"
        )
        shape = jd.DomainTransformerConfig(
            **dict(num_layers=2, num_heads=2, hidden_size=16, mlp_size=24, context=LENGTHS[layout], attention="xla"),
            **dict(vocab_size=tokenizer.vocab_size, field_slots=tokenizer.field_slots, positions=positions),
        )
        if visit is not None:
            model = jd.JointFusionModel(shape.replace(anchoring=jd.Anchoring(visit=visit)))
            shape = configure(model, dataset.corpus, jd.TrainConfig(), shape.context).config
        votes = None if visit is None else {"features": 0.2, "joint": 0.5, "linear": 0.3}
        config = SavedConfig(
            transformer=shape, windowing=dataset.windowing, head=HEAD, target=dataset.target, votes=votes
        )
        saved = SavedModel(config, tokenizer, featurizer=dataset.featurizer, statistics={"metrics": {"eval_loss": 0.5}})
        batch = stack(dataset.rows(np.arange(1), shape.anchoring))
        model = JaxBackend.of(saved).model.clone(config=shape)
        return dataclasses.replace(saved, params=random_weights(model.init, *batch[:3], seed=2)), dataset

    return make


@pytest.fixture(scope="session")
def pretrained(untrained):
    """The model of visits under the default objectives: as it is saved, as it is trained, and some of its rows."""
    tuned, dataset = untrained("visits")
    shape, corpus = tuned.config.transformer, dataset.corpus
    objectives = make_objectives(shape.anchoring, jd.PretrainConfig().objectives)
    timeline = Timeline(corpus.histories, shape.anchoring, shape.context)
    rows = ObjectiveRows.pack(
        Observed.of(timeline, corpus.holdout, np.arange(corpus.histories.num_users)), objectives, 0
    )
    model = PretrainingModel(shape, objectives)
    params = random_weights(model.init, stack([rows[0]]))
    counts = rows.observed.counts
    catalogue = Catalogue.fit([Sample(corpus.histories, counts, counts)], tuned.tokenizer, shape.anchoring, 1)
    config = SavedConfig(transformer=shape, windowing=dataset.windowing)
    saved = SavedModel(config, tuned.tokenizer, params, catalogue=catalogue)
    return types.SimpleNamespace(saved=saved, model=model, rows=rows)


@pytest.fixture(scope="session")
def torch():
    torch = pytest.importorskip("torch")
    torch.set_num_threads(1)  # on tensors this small, more threads only wait for each other
    # pytest would give a logger that does not propagate a handler, for which torch records every step of a trace.
    logging.getLogger("torch.__trace").propagate = True
    pytest.importorskip("transformers")
    return torch


@pytest.fixture
def without_torch(monkeypatch):
    def find_spec(name, *_):
        if name == "torch":
            raise ModuleNotFoundError("No module named 'torch'", name=name)

    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr(sys, "meta_path", [types.SimpleNamespace(find_spec=find_spec), *sys.meta_path])


@pytest.fixture(scope="session")
def exports(torch, tmp_path_factory, untrained):
    """By task, the JAX model, its dataset and its export."""

    @functools.cache
    def make(task):
        folder, (saved, dataset) = tmp_path_factory.mktemp(task), untrained(task)
        saved.save(folder / "model")
        path = export_to_torch(folder / "model", folder / "export").path
        return types.SimpleNamespace(saved=saved, dataset=dataset, path=path)

    return make


@pytest.fixture(scope="session")
def in_jax(untrained):
    """By task, the scorer that an export must agree with. It has the plain attention kernel, which compiles fastest."""

    @functools.cache
    def make(task):
        saved, _ = untrained(task)
        return jd.Scorer(
            saved, JaxBackend(JaxBackend.of(saved).model.clone(config=saved.config.transformer), saved.params)
        )

    return make


@pytest.fixture
def model(tmp_path, untrained):
    """A saved model's folder."""
    untrained("regression")[0].save(tmp_path / "model")
    return tmp_path / "model"
