import pytest

import jaxdomain as jd


@pytest.mark.parametrize(("num_rows", "cost", "steps"), [(160, 1, 300), (7000, 1, 2000), (7000, 2.5, 800)])
def test_pretraining_takes_thirty_epochs_within_its_budget(num_rows, cost, steps):
    config = jd.PretrainConfig().sized("tiny", num_rows, cost=cost)
    assert config.steps_for(num_rows, config.rows_per_device) == steps


@pytest.mark.parametrize(("num_rows", "num_devices", "steps"), [(1280, 1, 2000), (1280, 8, 300), (64_000, 8, 2000)])
def test_a_cap_on_steps_never_lengthens_pretraining(num_rows, num_devices, steps):
    config = jd.PretrainConfig().sized("tiny", num_rows)
    assert config.steps_for(num_rows, config.rows_per_device * num_devices) == steps


@pytest.mark.parametrize(("num_rows", "steps"), [(1280, 200), (12_800, 300), (128_000, 3000)])
def test_a_cap_on_steps_never_lengthens_fine_tuning(num_rows, steps):
    config = jd.FinetuneConfig().sized("tiny", num_rows, 8 * num_rows)
    assert config.steps_for(num_rows, config.rows_per_device * 8) == steps


def test_the_length_of_fine_tuning_follows_from_the_data_unless_it_is_set():
    for num_examples, expected in {
        200: (200, 34),
        20_000: (471, 79),
        100_000: (1000, 167),
        5_000_000: (39_063, 500),
    }.items():
        config = jd.FinetuneConfig().sized("tiny", num_examples // 8, num_examples)
        assert (config.steps_for(num_examples // 8, config.rows_per_device), config.eval_steps) == expected
        assert config.early_stopping_patience == 3
    assert jd.FinetuneConfig(max_steps=300).sized("tiny", 25, 200).early_stopping_patience is None
