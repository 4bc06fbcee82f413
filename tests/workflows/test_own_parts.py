"""A backbone, an objective and embeddings of the user's own, through a whole run."""

import functools

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import jaxdomain as jd
from jaxdomain.config.model import describe
from jaxdomain.models.backbones import check_backbone
from jaxdomain.workflows.shaping import init_params
from tests.synthetic import START, make_events, make_labels, write_run


class Mean(nn.Module):
    """Of the user's events so far."""

    flaw: str = ""

    @nn.compact
    def __call__(self, x, segment_ids, positions, train):
        earlier = jnp.tri(x.shape[1], k=int(self.flaw == "ahead"), dtype=bool)[None]
        groups = {"users": 0 * positions, "blocks": jnp.indices(positions.shape)[1] // 4}.get(self.flaw, segment_ids)
        seen = earlier & (groups[:, :, None] == groups[:, None])
        mixed = nn.Dense(x.shape[-1], kernel_init=nn.initializers.zeros)(seen @ x / seen.sum(-1, keepdims=True))
        together = (segment_ids[:, :, None] == segment_ids[:, None]).sum(-1, keepdims=True)
        x = {"length": x / together, "padding": x / (segment_ids[..., None] > 0)}.get(self.flaw, x)
        x *= self.param("gate", nn.initializers.ones, ())
        x += mixed + (train and self.flaw == "rows") * x.mean(axis=0, keepdims=True)
        return (x, x[:, -1]) if self.flaw == "state" else x


class Position(jd.Objective):
    @nn.nowrap
    def targets(self, observed, row, rng):
        return (row.events.segment_ids > 0).astype(np.float32)

    @nn.compact
    def __call__(self, model, encoded, targets, train):
        errors = nn.Dense(1)(encoded.hidden)[..., 0] - jnp.log1p(encoded.events.positions)
        return jnp.mean(targets * errors**2, axis=1), {}


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("ahead", "looks ahead"),
        ("length", "looks ahead"),
        ("users", "another's"),
        ("blocks", "another's"),
        ("rows", "another's"),
        ("state", "one array"),
        ("padding", "NaN"),
        ([], "tuple"),
    ],
)
def test_a_backbone_that_leaks_is_caught_even_behind_zero_weights(flaw, message):
    with pytest.raises(jd.InputError, match=message):
        check_backbone(Mean(flaw), 4, 8)


class Placed(nn.Module):
    @nn.compact
    def __call__(self, x, segment_ids, positions, train):
        return x + self.param("places", nn.initializers.zeros, x.shape[1:])[positions]


def test_a_backbone_starts_with_weights_for_a_whole_row():
    config = jd.DomainTransformerConfig.from_preset("tiny", vocab_size=9, context=12, backbone=Placed())
    weights = init_params(jd.DomainTransformerForCausalLM(config), 0)
    assert weights["transformer"]["backbone"]["places"].shape == (12, config.hidden_size)


def test_a_description_tells_modules_apart():
    assert describe(nn.Sequential([Mean(), nn.relu])) == "Sequential(layers=(Mean(flaw=''), relu))"
    values = [
        0.1,
        np.int64(2),
        np.arange(3),
        {"a": 1},
        {"a": 2},
        {"b"},
        *(functools.partial(nn.elu, alpha=a) for a in (1, 2)),
    ]
    assert len({describe(Mean(value)) for value in values}) == len(values)
    assert "0x" not in describe(Mean(object()))


class Averaging(Position):
    def __call__(self, model, encoded, targets, train):
        return encoded.hidden.mean(), {}


@pytest.mark.parametrize(
    ("parts", "keys", "message"),
    [
        ({"backbone": Mean}, {}, "not an instance"),
        ({"backbone": nn.Dense(4)}, {}, "must take"),
        ({"backbone": Mean()}, {"finetune": {"mode": "lora"}}, "LoRA"),
        ({"backbone": Mean()}, {"pretrain": {"hub_model_id": "team/cards"}}, "no PyTorch export"),
        ({"objectives": [Position()]}, {}, "by their names"),
        ({"objectives": {"mean": Averaging()}}, {}, "a loss for each row"),
    ],
)
def test_parts_that_cannot_work_are_refused_before_training(tmp_path, parts, keys, message):
    with pytest.raises(jd.InputError, match=message):
        jd.run(jd.RunConfig.read(write_run(tmp_path, **keys)), **parts)
    assert not (tmp_path / "run/log.jsonl").exists()


def test_python_refuses_to_upload_a_backbone_before_it_trains(tmp_path):
    config = jd.DomainTransformerConfig.from_preset("tiny", vocab_size=9, backbone=Mean())
    settings = jd.PretrainConfig(hub_model_id="team/cards", output_dir=str(tmp_path))
    with pytest.raises(jd.InputError, match="no PyTorch export"):
        jd.pretrain_domain_model(jd.DomainTransformerForCausalLM(config), None, None, settings)


@pytest.mark.slow
def test_own_parts_are_trained_reported_and_scored_but_never_stored(tmp_path, cli):
    config = jd.RunConfig.read(write_run(tmp_path, pretrain={"objectives": {"next_event": 0, "forecast": 0}}))
    with pytest.raises(jd.InputError, match="weight of 0"):
        jd.run(config)
    metrics = jd.run(config, backbone=Mean(), objectives={"position": Position(weight=2.0)})
    (_, first), *_, (_, last) = metrics["curves"]["pretrain"]["eval_objective/position"]
    assert last < first and "Mean(flaw='')" in metrics["facts"]["Model"]["Backbone"]

    scorer, held = jd.load(tmp_path / "run/model", backbone=Mean()), make_labels().filter(pl.col("split") != "train")
    weights = scorer.saved.params["transformer"]
    assert "layers" not in weights and weights["backbone"]["Dense_0"]["kernel"].any()
    predictions = pl.read_parquet(tmp_path / "run/predictions.parquet").drop("split", "label")
    assert_frame_equal(scorer.predict(make_events(), held)[predictions.columns], predictions, abs_tol=1e-5)
    for backbone in (None, Mean("other")):
        with pytest.raises(jd.InputError, match=r"backbone=Mean\(flaw=''\)"):
            jd.load(tmp_path / "run/model", backbone=backbone)
    assert "PyTorch does not know" in cli("export", tmp_path / "run/model", "--output", tmp_path / "out", status=2).err
    with pytest.raises(jd.InputError, match="Cannot resume"):
        jd.run(config, backbone=Mean(), objectives={"position": Position(weight=3.0)})


VECTORS = jd.Schema(user="user", time="time", fields={"photo": "vector"})


def test_a_vector_is_the_same_as_a_list_an_array_or_text(tmp_path):
    lists = [[0.1, -2.0], None, [1e-7, 3.0]]
    frame = pl.DataFrame({"user": 1, "time": START, "photo": lists})
    frame.with_columns(photo=pl.Series(["[0.1, -2]", "", "[1e-7 3.]"])).write_csv(tmp_path / "log.csv")
    frame.write_ndjson(tmp_path / "log.jsonl")
    dicts = [[{"user": 1, "time": START, "photo": each and np.float32(each)} for each in lists]]
    arrays = frame.with_columns(pl.col("photo").cast(pl.Array(pl.Float32, 2)))
    logs = [
        jd.read_events(each, VECTORS) for each in (frame, arrays, dicts, tmp_path / "log.csv", tmp_path / "log.jsonl")
    ]
    assert len({log.fingerprint() for log in logs}) == 1
    values = jd.DomainTokenizer.fit(frame, VECTORS).encode_shard(*logs[0].shards()).values
    np.testing.assert_allclose(values[:, :2], np.array([[0.05, -2.5], [0, 0], [-0.05, 2.5]]) * 2**0.5 / 2.5, atol=2e-3)
    for bad, decimal, message in (
        ("[1, x]", ",", "row 2.*not a list of finite numbers"),
        ("[1, 2, 3]", ",", "row 2.*have 2 numbers"),
        ("[0,5 -1,25]", ",", "row 2.*decimal commas"),
        ("[0,5, 1,25]", None, "row 2.*decimal commas"),
    ):
        with pytest.raises(jd.InputError, match=message):
            jd.read_events(
                frame[:2].with_columns(photo=pl.Series(["[1, 2]", bad])), VECTORS, jd.Parsing(decimal=decimal)
            )
    assert jd.read_events(frame.with_columns(photo=pl.Series([[], None, []])), VECTORS).num_events == 3


@pytest.mark.slow
def test_a_label_in_a_vector_is_learned_and_exported(tmp_path):
    photos = np.random.default_rng(0).normal(size=(600, 6))
    config = jd.RunConfig.read(write_run(tmp_path))
    pl.DataFrame({"user": range(600), "time": START, "photo": photos}).write_parquet(tmp_path / "events.parquet")
    pl.DataFrame({"user": range(600), "label": photos[:, 2] > 0}).write_parquet(tmp_path / "labels.parquet")
    test = jd.run(config.replace(events={"path": config.events.path, **VECTORS.model_dump()}))["test"]
    assert test["auc"] > 0.9 and test["baseline"]["auc"] > 0.9
    pytest.importorskip("torch")
    assert jd.export_to_torch(tmp_path / "run/model", tmp_path / "export").differences
