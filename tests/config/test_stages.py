"""The length of each stage, where the config sets none."""

import pytest

import jaxdomain as jd
from jaxdomain.config.sizing import Sizing

TINY = Sizing(preset="tiny")


def steps_of(config, num_rows, num_devices=1):
    return config.steps_for(num_rows, config.rows_per_device * num_devices)


@pytest.mark.parametrize(
    ("num_rows", "row_cost", "num_devices", "steps"),
    [(160, 1, 1, 150), (1280, 1, 1, 480), (7000, 2.5, 1, 400), (5120, 1, 8, 240), (64_000, 1, 8, 1000)],
)
def test_pretraining_takes_six_epochs_within_its_bounds_on_any_devices(num_rows, row_cost, num_devices, steps):
    config = TINY.pretraining(jd.PretrainConfig(), num_rows, row_cost)
    assert steps_of(config, num_rows, num_devices) == steps


@pytest.mark.parametrize(
    ("num_rows", "num_devices", "steps", "eval_steps"),
    [
        (25, 1, 200, 200),
        (2500, 1, 314, 314),
        (12_500, 1, 1000, 500),
        (625_000, 1, 39_063, 500),
        (2500, 8, 200, 200),
        (19_200, 8, 300, 300),
    ],
)
def test_the_length_of_fine_tuning_follows_from_the_data(num_rows, num_devices, steps, eval_steps):
    config = TINY.finetuning(jd.FinetuneConfig(), num_rows, 8 * num_rows, num_devices=num_devices)
    assert (steps_of(config, num_rows, num_devices), config.eval_steps) == (steps, eval_steps)
    assert config.early_stopping_patience is None


def test_a_length_that_was_set_is_neither_bounded_nor_ended_early():
    assert steps_of(TINY.pretraining(jd.PretrainConfig(num_epochs=10), 160_000), 160_000) == 100_000
    assert TINY.pretraining(jd.PretrainConfig(max_steps=300), 25).early_stopping_patience is None


@pytest.mark.parametrize("num_devices", [1, 8])
@pytest.mark.parametrize("preset", ["tiny", "24m-wide"])
def test_a_refresh_takes_its_share_of_the_steps_on_any_devices(preset, num_devices):
    usual, refresh = (Sizing(preset=preset, share=share).pretraining(jd.PretrainConfig(), 5120) for share in (1, 0.5))
    assert 2 * steps_of(refresh, 5120, num_devices) == steps_of(usual, 5120, num_devices)


def test_the_heads_first_steps_take_only_the_seed_and_the_side_effects_of_the_joint_ones():
    joint = jd.FinetuneConfig(seed=3, save_steps=9, max_steps=5, lr_scheduler_type="linear", resume_from_checkpoint="x")
    head = TINY.head_alone(joint, num_examples=12_800, num_devices=4)
    assert (head.seed, head.save_steps) == (3, 9)
    assert (head.max_steps, head.per_device_batch_size, head.learning_rate) == (800, 32, 6e-3)
    assert (head.lr_scheduler_type, head.resume_from_checkpoint) == ("cosine", None)


def test_bounds_on_steps_must_be_in_order():
    with pytest.raises(ValueError, match="fewest"):
        jd.TrainConfig(step_bounds=(9, 3))
