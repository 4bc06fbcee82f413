"""What can be exported, what is checked on the way, and what is refused."""

import dataclasses
import json
import re

import numpy as np
import pytest

import jaxdomain as jd
from jaxdomain import storage
from jaxdomain.cli import main
from jaxdomain.config.questions import QuestionList
from jaxdomain.converting import export_to_torch
from jaxdomain.errors import DamagedError
from jaxdomain.export import names, read_export, to_torch
from jaxdomain.export.card import model_card
from jaxdomain.saved import SavedModel


@pytest.mark.slow
def test_the_command_prints_the_largest_difference_and_no_progress_bar(torch, model, tmp_path, capsys):
    main(["export", str(model), "--output", str(tmp_path / "export")])
    printed = capsys.readouterr()
    pattern = r"JAX and PyTorch is (\S+) \(logits (\S+), embeddings (\S+), head outputs (\S+)\)"
    largest, *each = map(float, re.search(pattern, printed.out).groups())
    assert 0 < largest == max(each) < 1e-4
    assert printed.err == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    "pair",
    [("transformer/layers/query/kernel", "transformer/layers/value/kernel"), ("head/plr/bias", "head/plr/missing")],
)
def test_a_wrong_conversion_fails_and_leaves_nothing(torch, model, tmp_path, monkeypatch, pair):
    swapped = {one: names.NAMES[other] for one, other in (pair, pair[::-1])}
    monkeypatch.setattr(names, "NAMES", names.NAMES | swapped)
    with pytest.raises(jd.RunError, match="differ by more than 1e-04"):
        export_to_torch(model, tmp_path / "export")
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.slow
def test_rounding_is_allowed_beyond_the_tolerance_but_a_small_error_is_not(torch, model, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxdomain.converting.agreement.TOLERANCE", 1e-7)
    assert max(export_to_torch(model, tmp_path / "export").differences.values()) > 1e-7
    monkeypatch.undo()
    monkeypatch.setattr("jaxdomain.export.stock.NORM_EPSILON", 3e-5)
    with pytest.raises(jd.RunError, match=r"logits \S+e-0[34].*more than rounding explains"):
        export_to_torch(model, tmp_path / "other")


def test_an_unmapped_weight_is_an_error():
    with pytest.raises(jd.InputError, match="head/extra/kernel has no name"):
        to_torch({"head": {"extra": {"kernel": np.ones((2, 2))}}})


def test_diverged_weights_are_refused(without_torch, model, tmp_path):
    saved = SavedModel.load(model)
    saved.params["transformer"]["norm"]["scale"] = np.full(16, np.nan, np.float32)
    saved.save(tmp_path / "diverged")
    with pytest.raises(jd.InputError, match=r"model\.norm\.weight is not finite"):
        export_to_torch(tmp_path / "diverged", tmp_path / "export")


def test_writing_needs_no_torch_but_scoring_does(without_torch, model, tmp_path, capsys):
    main(["export", str(model), "--output", str(tmp_path / "export")])
    assert "Nothing was compared with JAX, because torch is not installed" in capsys.readouterr().out
    np.testing.assert_equal(read_export(tmp_path / "export")[1], to_torch(SavedModel.load(model).params))
    assert "not compared" in (tmp_path / "export" / "README.md").read_text()
    with pytest.raises(jd.InputError, match=r"--onnx.*torch is not installed.*jaxdomain\[torch\]"):
        jd.load(tmp_path / "export")


def test_graphs_are_refused_where_they_cannot_be_traced(without_torch, model, tmp_path):
    with pytest.raises(jd.InputError, match=r"is not installed.*jaxdomain\[onnx\]"):
        export_to_torch(model, tmp_path / "export", onnx=True)
    assert not (tmp_path / "export").exists()


def test_every_answered_question_of_a_run_is_exported(without_torch, untrained, tmp_path, caplog):
    run = storage.as_path(tmp_path / "run")
    for name in ("regression", "multiclass"):
        untrained(name)[0].save(run / "questions" / name / "model")
    QuestionList(names=("regression", "late", "multiclass"), failures={"late": "It has no labels."}).write(run)
    for _ in range(2):
        folder = export_to_torch(run, tmp_path / "export").path
    assert "left out: late" in caplog.text
    models = QuestionList.read(folder).models(folder)
    assert list(models) == ["regression", "multiclass"]
    for name, model in models.items():
        np.testing.assert_equal(read_export(model).tensors, to_torch(untrained(name)[0].params))
    with pytest.raises(jd.InputError, match="holds one model"):
        export_to_torch(run, tmp_path / "other", hub_model_id="team/cards")


def test_only_an_earlier_export_is_replaced(without_torch, model, tmp_path):
    for taken in (model, tmp_path, model / "model.json"):
        with pytest.raises(jd.InputError, match="or an earlier PyTorch export"):
            export_to_torch(model, taken)
    export_to_torch(model, tmp_path / "export")
    export_to_torch(model, tmp_path / "export")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["export", "export.old-1", "model"]


def test_every_file_but_the_card_is_checked(without_torch, model, tmp_path):
    folder = export_to_torch(model, tmp_path / "export").path
    (folder / "README.md").write_text("My own words.")
    read_export(folder)
    for file in [path for path in folder.iterdir() if path.name != "README.md"]:
        data = file.read_bytes()
        file.write_bytes(data[:-2])
        with pytest.raises(DamagedError, match=file.name):
            jd.load(folder)
        file.unlink()
        with pytest.raises(DamagedError, match=file.name):
            jd.load(folder)
        file.write_bytes(data)


def test_foreign_folders_are_named_as_such(without_torch, model, tmp_path):
    foreign = tmp_path / "llama"
    foreign.mkdir()
    (foreign / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(jd.InputError, match="not a jaxdomain saved model or PyTorch export"):
        jd.load(foreign)
    with pytest.raises(jd.InputError, match="not a jaxdomain saved model or checkpoint"):
        export_to_torch(foreign, tmp_path / "export")
    with pytest.raises(jd.InputError, match="does not exist"):
        export_to_torch(tmp_path / "nowhere", tmp_path / "export")
    with pytest.raises(jd.InputError, match="holds a PyTorch export"):
        export_to_torch(export_to_torch(model, tmp_path / "export").path, tmp_path / "twice")
    storage.seal(foreign, "PyTorch export")
    with pytest.raises(DamagedError, match="cannot be read as a PyTorch export"):
        jd.load(foreign)


def test_the_users_text_stays_text_in_the_card(untrained):
    saved, _ = untrained("multiclass")
    text = "x\n```\n<script>{stage} | [a](b)"
    tokenizer = dataclasses.replace(saved.tokenizer, schema=jd.Schema(user=text, time="t", fields={text * 2: "text"}))
    config = saved.config.replace(target=saved.config.target.replace(classes=("a", text)))
    statistics = {"metrics": {f"eval_loss/{text}": 1.5}}
    card = model_card(dataclasses.replace(saved, tokenizer=tokenizer, config=config, statistics=statistics), {}, {})
    parts = card.split("\n```")
    assert not any("<script>" in prose for prose in parts[::2])
    blocks = [json.loads(code.removeprefix("json")) for code in parts[1::2] if code.startswith("json")]
    assert blocks[0]["user"] == text and blocks[2]["classes"] == ["a", text] and statistics["metrics"] in blocks
