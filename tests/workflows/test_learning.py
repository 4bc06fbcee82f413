"""The model learns what only it can: the order of events, and an interaction between an event and a feature."""

import numpy as np
import pytest

import jaxdomain as jd
from tests.synthetic import START, model_config

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("layout", ["event", "flat"])
def test_the_order_of_two_events_and_the_xor_of_an_event_and_a_feature_are_learned(layout):
    rng = np.random.default_rng(0)
    swapped, has_event, feature = rng.integers(0, 2, (3, 600))
    histories = [
        [{"time": START, "kind": kind} for kind in ("ba" if swap else "ab") + ("x" if has else "y") + "z"]
        for swap, has in zip(swapped, has_event, strict=True)
    ]
    # One label of four classes, named in text, holds both puzzles. Chance is 0.25, and one puzzle alone gives 0.5.
    labels = [f"order {swap}, xor {xor}" for swap, xor in zip(swapped, has_event ^ feature, strict=True)]
    tokenizer = jd.DomainTokenizer.fit(
        histories, jd.Schema(user="user", time="time", fields={"kind": "category"}), layout=layout
    )
    options = dict(features=feature[:, None], max_length=5 if layout == "event" else 13, summaries=False)
    dataset = jd.prepare_finetune_dataset(histories, labels, tokenizer, **options)
    model = jd.JointFusionModel(model_config(tokenizer), jd.HeadConfig(num_members=2, feature_dropout=0, dropout=0))
    rates = dict(learning_rate=5e-3, head_learning_rate=5e-3, lr_scheduler_type="constant")
    config = jd.FinetuneConfig(max_steps=500, per_device_batch_size=16, head_first_steps=0, **rates)
    run = jd.finetune_domain_model(model, dataset, config)

    test = dataset.indices("test")
    examples = dataset.examples.keys.drop("cutoff").hstack(dataset.examples.features)[test]
    assert (run.scorer.predict(histories, examples)["prediction"].to_numpy() == np.array(labels)[test]).mean() > 0.95
