"""An export works in stock transformers, with none of our code."""

import re
import shutil

import jax
import numpy as np
import pytest

import jaxdomain as jd
from jaxdomain.converting import export_to_torch
from jaxdomain.saved import SavedModel
from tests.reference import ROOT

GUIDE = ROOT / "docs" / "guides" / "pytorch.md"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def transformers(torch):
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def pretrained(untrained):
    """A flat NoPE model without a head."""
    saved, _ = untrained("multiclass")
    config = saved.config.replace(
        transformer=saved.config.transformer.replace(positions="none"), head=None, target=None
    )
    return SavedModel(config, saved.tokenizer, {"transformer": saved.params["transformer"]})


@pytest.fixture(scope="module")
def flat(transformers, pretrained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("flat")
    pretrained.save(folder / "model")
    return export_to_torch(folder / "model", folder / "export").path


def code_of(page):
    return re.findall(r"^```py(?:thon)?\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def jax_logits(saved, input_ids):
    model = jd.DomainTransformerForCausalLM(saved.config.transformer)
    return np.asarray(jax.jit(model.apply)({"params": {"transformer": saved.params["transformer"]}}, input_ids))


def test_a_flat_model_gives_jax_logits_and_generates_by_them(torch, transformers, flat, pretrained, events):
    model, found = transformers.AutoModelForCausalLM.from_pretrained(flat, output_loading_info=True)
    assert model.config.model_type == "smollm3" and not any(found.values())
    text = "".join(pretrained.tokenizer.decode(max(pretrained.tokenizer.encode(events), key=len)[:12]))
    prompt = transformers.AutoTokenizer.from_pretrained(flat)(text, return_tensors="pt")
    ids = model.generate(**prompt, min_new_tokens=8, max_new_tokens=8, do_sample=False)
    expected = jax_logits(pretrained, ids.numpy())
    np.testing.assert_allclose(model(ids).logits.detach(), expected, atol=1e-4, rtol=0)
    assert ids[0, 12:].tolist() == expected[0, 11:-1].argmax(-1).tolist()


def test_an_event_model_gives_jax_logits_through_inputs_embeds(torch, transformers, exports, events):
    case = exports("binary")
    model = transformers.AutoModelForCausalLM.from_pretrained(case.path)
    assert model.config.model_type == "llama"
    ids = max(jd.DomainTokenizer.load(case.path).encode(events), key=len)[None, :8]
    inputs = 0
    for field in torch.tensor(ids).split(model.config.field_slots, dim=-1):  # as the model card describes it
        used = (field != model.config.pad_token_id)[..., None]
        inputs += (model.get_input_embeddings()(field) * used).sum(-2) / used.sum(-2).clamp(min=1)
    found = model(inputs_embeds=inputs).logits.detach()
    np.testing.assert_allclose(found, jax_logits(case.saved, ids), atol=1e-4, rtol=0)


@pytest.mark.parametrize("separator", ["", " "])
def test_the_auto_tokenizer_gives_our_ids(transformers, flat, exports, separator):
    for folder in (flat, exports("binary").path):  # the model's type must not choose the tokenizer's
        ours, stock = jd.DomainTokenizer.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
        assert {'[shop="[BOS]"]', "[shop=corner shop]"} < set(ours.tokens)
        ids = list(range(ours.vocab_size))
        assert len(stock) == ours.vocab_size and (stock.pad_token_id, stock.bos_token_id) == (0, 1)
        assert stock(list(ours.tokens))["input_ids"] == [[token] for token in ids]
        assert stock(separator.join(ours.tokens))["input_ids"] == ids
        assert stock.decode(ids) == " ".join(ours.tokens)
        with pytest.raises(Exception, match="UNK"):
            stock("[shop=no such shop]")


def test_a_flat_model_takes_a_step_in_the_trainer(transformers, flat, events, tmp_path):
    pytest.importorskip("accelerate")
    model = transformers.AutoModelForCausalLM.from_pretrained(flat)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    rows = [{"input_ids": ids[:32, 0].tolist()} for ids in jd.DomainTokenizer.load(flat).encode(events)]
    collator = transformers.DataCollatorForLanguageModeling(transformers.AutoTokenizer.from_pretrained(flat), mlm=False)
    loss = model(**collator(rows)).loss.item()
    settings = dict(max_steps=1, per_device_train_batch_size=len(rows), report_to="none", use_cpu=True)
    result = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **settings), collator, rows).train()
    assert result.training_loss == pytest.approx(loss, rel=1e-4)  # it went on from the exported weights
    assert not any(weight.equal(before[name]) for name, weight in model.state_dict().items())


def test_a_pretrained_export_embeds_but_has_no_scores(torch, flat, events, labels):
    scorer = jd.load(flat)
    dataset = scorer.dataset(events)
    outputs = scorer.module(**next(iter(torch.utils.data.DataLoader(dataset, batch_size=len(dataset)))))
    np.testing.assert_allclose(outputs["embeddings"].detach(), scorer.embed(events)["embedding"].to_numpy(), atol=1e-5)
    with pytest.raises(jd.InputError, match="only pre-trained"):
        scorer.predict(events)
    with pytest.raises(jd.InputError, match="only pre-trained"):
        scorer.dataset(events, labels["binary"], split="train")


def test_the_code_in_the_docs_and_in_the_card_runs(exports, flat, events, labels, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, folder in {
        "cards-torch": exports("binary").path,
        "DIR": exports("binary").path,
        "flat-torch": flat,
    }.items():
        shutil.copytree(folder, name)
    for name, table in {"events": events, "labels": labels["binary"], "examples": labels["binary"]}.items():
        table.write_parquet(f"{name}.parquet")
    for page in (GUIDE, ROOT / "docs" / "reference" / "export.md", tmp_path / "DIR" / "README.md"):
        blocks = [block for block in code_of(page) if "pretrained-torch" not in block]  # test_pretrained runs that one
        assert blocks
        exec(compile("\n".join(blocks), page.name, "exec"), {})
    assert (tmp_path / "cards-torch-2" / "head.safetensors").exists()
