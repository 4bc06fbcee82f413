"""An export's ONNX graphs give JAX's scores, and need neither JAX nor PyTorch."""

import functools
import json
import re
import subprocess
import sys
import tomllib

import numpy as np
import pytest
from polars.testing import assert_frame_equal

import jaxdomain as jd
from jaxdomain.converting import export_to_torch
from tests.reference import ROOT

pytestmark = pytest.mark.slow

CLOSE = {"abs_tol": 1e-5, "rel_tol": 0}


@pytest.fixture(scope="module")
def graphs(exports, tmp_path_factory):
    """By task, an export with ONNX graphs."""
    pytest.importorskip("onnxscript")

    @functools.cache
    def make(task):
        path = tmp_path_factory.mktemp(task) / "export"
        jd.load(exports(task).path).save(path, onnx=True)
        return path

    return make


@pytest.mark.parametrize("task", ["multiclass", "regression", "total", "visits", "events"])  # each layout and task
def test_the_graphs_score_as_jax_does(graphs, in_jax, events, labels, task, request):
    """The first examples have no events, and the last more than fit the context."""
    path, expected = graphs(task), in_jax(task).predict(events, labels[task])
    request.getfixturevalue("without_torch")
    scorer = jd.load(path)
    for rows in (slice(47, 48), slice(5), slice(48)):
        assert_frame_equal(
            scorer.predict(events, labels[task][rows]).select(expected.columns[:-1]), expected[rows, :-1], **CLOSE
        )
    for row in (0, 7, 47):
        example = labels[task].row(row, named=True)
        one = scorer.score_one(events.filter(card=example["card"]).to_dicts(), example["cutoff"], example)
        assert one["score"] == pytest.approx(expected["score"][row], abs=1e-5)


def test_the_head_graph_itself_gives_a_totals_scores(graphs, in_jax, events, labels):
    """A scorer takes the graph's logits, but a caller from another language takes its scores."""
    import onnxruntime

    in_onnx, examples = jd.load(graphs("total")), labels["total"]
    items = list(in_onnx.dataset(events, examples))
    inputs = {
        "embeddings": in_onnx.embed(events, examples)["embedding"].to_numpy(),
        "numeric": np.array([item["numeric"] for item in items]),
        "categorical": np.array([item["categorical"] for item in items], np.int64),
    }
    (scores,) = onnxruntime.InferenceSession(graphs("total") / "head.onnx").run(["scores"], inputs)
    np.testing.assert_allclose(scores[:, 0], in_jax("total").predict(events, examples)["score"], atol=1e-5, rtol=0)


def test_reasons_are_those_of_pytorch(graphs, exports, events, labels):
    found, expected = (
        jd.load(path).predict(events, labels["visits"][40:], reasons=2)
        for path in (graphs("visits"), exports("visits").path)
    )
    assert_frame_equal(found, expected, **CLOSE)


def test_the_graphs_take_the_inputs_that_the_guide_describes(graphs, in_jax, events, labels):
    import onnxruntime

    path, examples = graphs("visits"), labels["visits"][47:]
    item = jd.load(path).dataset(events, examples)[0]
    inputs = {name: values[None] for name, values in item.items()}
    inputs |= {
        "places": inputs["places"].astype(np.int64),
        "segment_ids": np.ones(inputs["elapsed"].shape, np.int64),
        "positions": np.arange(inputs["elapsed"].shape[1])[None],
        "newest": inputs["attention_mask"].sum(axis=1, keepdims=True) - 1,
        "idle": inputs["idle"][:, None],
        "calendar": inputs["calendar"][:, None],
    }
    embed, head = (onnxruntime.InferenceSession(path / f"{name}.onnx") for name in ("embed", "head"))
    (embeddings,) = embed.run(["embeddings"], {each.name: inputs[each.name] for each in embed.get_inputs()})
    features = {"numeric": inputs["numeric"], "categorical": inputs["categorical"].astype(np.int64)}
    (scores,) = head.run(["scores"], {"embeddings": embeddings[:, 0], **features})
    assert scores.item() == pytest.approx(in_jax("visits").predict(events, labels["visits"])["score"][47], abs=1e-5)

    guide = (ROOT / "docs" / "reference" / "serving.md").read_text(encoding="utf-8")
    names = [each.name for graph in (embed, head) for each in (*graph.get_inputs(), *graph.get_outputs())]
    assert [name for name in names if f"`{name}`" not in guide] == []


def test_a_graph_names_no_file_of_the_machine_that_wrote_it(graphs):
    for file in ("embed.onnx", "head.onnx"):
        assert not re.search(rb"\w\.py\b.{0,3} line", (graphs("visits") / file).read_bytes())


def test_scores_follow_the_module_once_it_is_trained(torch, graphs, events, labels, tmp_path):
    scorer = jd.load(graphs("regression"))
    before = scorer.predict(events, labels["regression"])
    torch.nn.init.constant_(scorer.module.head.output.bias, 3)
    after = scorer.predict(events, labels["regression"])
    assert (after["score"] - before["score"]).abs().min() > 0.1
    scorer.save(tmp_path)
    assert_frame_equal(jd.load(tmp_path).predict(events, labels["regression"]), after)


def test_a_wrong_graph_fails_the_export(graphs, untrained, tmp_path, monkeypatch):
    saved, _ = untrained("regression")
    traced = {file.stem: file.read_bytes() for file in graphs("regression").glob("*.onnx")}
    bias = saved.params["head"]["output"]["bias"].tobytes()
    traced["head"] = traced["head"].replace(bias, bytes(len(bias)))
    monkeypatch.setattr("jaxdomain.export.tracing.trace", lambda *_: traced)
    saved.save(tmp_path / "model")
    with pytest.raises(jd.RunError, match=r"ONNX head outputs \S+e-0[12]"):
        export_to_torch(tmp_path / "model", tmp_path / "export", onnx=True)
    assert not (tmp_path / "export").exists()


_SERVICE = """
import importlib.metadata, json, re, sys
def normal(name):
    return re.sub("[-_.]+", "-", name).lower()
absent = set(map(normal, sys.argv[2:]))
for module, distributions in importlib.metadata.packages_distributions().items():
    if absent.issuperset(map(normal, distributions)):
        sys.modules[module] = None  # importing it now fails
import jaxdomain as jd
scorer, request = jd.load(sys.argv[1]), json.load(sys.stdin)
print(json.dumps([scorer.score_one(*request)["score"], scorer.score_one(*request, reasons=1)["score"]]))
"""


def test_the_serving_requirements_are_all_that_scoring_needs(graphs, in_jax, events, labels, monkeypatch):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    whole = {*project["dependencies"], *project["optional-dependencies"]["onnx"]}
    lines = (ROOT / "requirements-serving.txt").read_text(encoding="utf-8").splitlines()
    serving = {line for line in lines if not line.startswith("#")}
    assert serving < whole

    absent = [re.match(r"[\w.-]+", each)[0] for each in whole - serving if not each.startswith("jaxdomain")]
    example = labels["visits"].row(47, named=True)
    request = json.dumps([events.filter(card=example["card"]).to_dicts(), example["cutoff"], example], default=str)
    line = [sys.executable, "-c", _SERVICE, graphs("visits"), *absent, "jaxlib", "torch", "transformers"]
    printed = subprocess.run(line, input=request, text=True, stdout=subprocess.PIPE, check=True, cwd=ROOT).stdout
    expected = in_jax("visits").predict(events, labels["visits"])["score"][47]
    assert json.loads(printed) == pytest.approx([expected, expected], abs=1e-5)
