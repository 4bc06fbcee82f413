"""A run goes by the config that it started with. Editing its settings.json stands in for another release's defaults."""

import json

import pytest

import jaxdomain as jd
from jaxdomain import storage
from jaxdomain.config.mistakes import section_of
from jaxdomain.config.settings import Settings
from jaxdomain.config.stages import SIDE_EFFECTS
from jaxdomain.config.tables import Join, TableConfig
from jaxdomain.errors import DamagedError, InputError
from jaxdomain.versions import upgrade_keys
from jaxdomain.versions.defaults import FIRST_DEFAULTS

VISITS = {"path": "visits.csv", "time": "day", "fields": {"fee": "amount"}, "join": [{"path": "w.csv", "key": "ward"}]}


def config(**sections):
    return jd.RunConfig(output="run", events={"user": "patient", "tables": {"visits": VISITS}}, **sections)


@pytest.fixture
def folder(tmp_path):
    return storage.as_path(tmp_path)


def start(folder, first_config, edit=lambda stored: None):
    Settings.keep(folder, dict(first_config))
    (folder / "tokens").mkdir()
    stored = json.loads((folder / "settings.json").read_text())
    edit(stored)
    (folder / "settings.json").write_text(json.dumps(stored))


def resume(folder, later_config):
    return Settings.keep(folder, dict(later_config)).resolve(later_config)


def test_unset_keys_keep_the_values_that_the_run_started_with_at_any_depth(folder):
    def other_defaults(stored):
        stored["config"]["tokenizer"]["num_bins"] = 3
        stored["config"]["finetune"]["head"]["num_members"] = 5
        stored["config"]["events"]["tables"]["visits"]["join"][0]["encoding"] = "cp1252"
        stored["recipe"]["pretrain"]["tiny"]["values"]["learning_rate"] = 0.05

    start(folder, config(), other_defaults)
    resumed = resume(folder, config(tokenizer={"gap": False}))
    assert (resumed.tokenizer.num_bins, resumed.tokenizer.gap) == (3, False)
    assert resumed.finetune.head.num_members == 5
    assert resumed.events.joins[0].encoding == "cp1252"
    assert resumed.tokenizer.model_fields_set == {"gap"}
    recipe = Settings.read(folder, {}).recipe
    assert resumed.pretrain.sized("tiny", 100, recipe=recipe).learning_rate == 0.05


def test_a_key_that_is_removed_from_the_config_is_no_longer_in_force(folder):
    start(folder, config(pretrain={"max_steps": 7}, labels={"path": "labels.csv"}))
    resumed = resume(folder, config())
    assert (resumed.pretrain.max_steps, resumed.labels) == (None, None)


def test_a_key_that_is_newer_than_the_run_takes_its_old_value_unless_it_is_set(folder):
    start(folder, config(), lambda stored: stored["config"]["model"].pop("readout"))
    assert resume(folder, config()).model.readout == "last"
    assert resume(folder, config(model={"readout": "anchor"})).model.readout == "anchor"
    with pytest.raises(InputError, match=r"started with: visits need `readout: anchor`"):
        resume(folder, config(model={"visit": "1d"}))


def test_the_file_changes_only_when_the_config_gains_a_section(folder):
    start(folder, config())
    before = (folder / "settings.json").read_text()
    resume(folder, config(tokenizer={"num_bins": 4}))
    assert (folder / "settings.json").read_text() == before
    resume(folder, config(labels={"path": "labels.csv"}))
    assert Settings.read(folder, {}).config["labels"]["valid_share"] == 0.15


def test_a_folder_that_holds_no_work_starts_anew(folder):
    Settings.keep(folder, dict(config(tokenizer={"num_bins": 4})))
    assert Settings.keep(folder, dict(config())).config["tokenizer"]["num_bins"] == 21


def test_a_newer_file_and_a_damaged_one_are_refused(folder):
    start(folder, config(), lambda stored: stored.update(format_version=storage.FORMAT_VERSION + 1))
    with pytest.raises(InputError, match="Upgrade jaxdomain"):
        resume(folder, config())
    (folder / "settings.json").write_text("{")
    with pytest.raises(DamagedError, match=r"settings\.json"):
        resume(folder, config())


def keys_of(record):
    """Each optional key that can change a result, in this config class and in its sections."""
    for key, field in record.model_fields.items():
        if section := section_of(field.annotation):
            yield from keys_of(section)
        elif not field.is_required() and key not in SIDE_EFFECTS:
            yield record, key


def test_every_key_has_a_value_for_the_runs_that_are_older_than_it():
    sections = [jd.RunConfig.model_fields[name] for name in ("events", "labels", "tokenizer", "model", "partitions")]
    records = [*(section_of(each.annotation) for each in sections), TableConfig, Join, jd.PretrainConfig]
    lacking = [
        f"{record.__name__}.{key}"
        for root in [*records, jd.FinetuneConfig]
        for record, key in keys_of(root)
        if key not in {"path", *FIRST_DEFAULTS.get(record.__name__, ()), *upgrade_keys(record, {})}
    ]
    assert not lacking, "Add each of these to ADDED in jaxdomain/versions/keys.py."
