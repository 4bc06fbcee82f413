"""A make-believe later release: a copy of the package with more keys, and other defaults and presets."""

import os
import pathlib
import re
import shutil
import subprocess
import sys

import jax

import jaxdomain as jd

ADDED = {
    "config/tokenizer.py": ["TokenizerConfig"],
    "config/model.py": ["DomainTransformerConfig", "HeadConfig", "ModelConfig"],
    "config/training.py": ["TrainConfig"],
    "config/tables.py": ["Spelling"],
}
STORED = {
    "schema.py": ["Field"],
    "saved.py": ["SavedConfig"],
    "rows/windows.py": ["Windowing"],
    "features/plan.py": ["SummaryPlan"],
    "features/featurizer.py": ["Featurizer"],
    "tokenizer/tokenizer.py": ["_StoredTokenizer"],
}
CHANGED = {
    "config/tokenizer.py": {"max_categories": 2, "num_bins": 3},
    "config/model.py": {"layout": '"flat"', "num_members": 3, "feature_dropout": 0.25},
    "config/training.py": {"early_stopping_patience": 1, "lr_scheduler_type": '"linear"', "seed": 7},
    "config/stages.py": {"num_epochs": 1, "cross_l2": 0.5},
    "config/recipe.py": {"batch_size": 8, "head_steps": (3, 3)},
}
PRESETS = {"config/presets.py": {"mlp_size": 48}, "config/recipe.py": {"learning_rate": 0.05}}

_INHERITED = (
    "jax_platforms",
    "jax_num_cpu_devices",
    "jax_disable_most_optimizations",
    "jax_compilation_cache_dir",
    "jax_persistent_cache_min_compile_time_secs",
)
_IMPORTS = "import typing\nfrom jaxdomain.record import Before\n"
_PLAIN = "    unmarked: int = 1\n"
_MARKED = '    marked: typing.Annotated[str, Before("old")] = "new"\n'
_MAPPING = '    weights: typing.Annotated[dict[str, float], Before({"old": 1})] = {"new": 1}\n'


def write_later_release(folder):
    package = shutil.copytree(pathlib.Path(jd.__file__).parent, folder / "jaxdomain")

    def edit(name, pattern, replacement):
        text, count = re.subn(pattern, replacement, (package / name).read_text(), flags=re.MULTILINE)
        assert count, f"{name} no longer has {pattern}"
        (package / name).write_text(text)

    for files, keys in (
        (ADDED, _PLAIN + _MARKED),
        (STORED, _PLAIN),
        ({"config/stages.py": ["PretrainConfig"]}, _MAPPING),
    ):
        for name, records in files.items():
            for record in records:
                edit(name, rf"^class {record}\(.*\n", rf"{_IMPORTS}\g<0>{keys}")
    for name, defaults in CHANGED.items():
        for key, value in defaults.items():
            edit(name, rf"^(    {key}: .* = ).*[^,\n]$", rf"\g<1>{value}")
    for name, numbers in PRESETS.items():
        for key, value in numbers.items():
            edit(name, rf"\b{key}=[\d.e-]+", f"{key}={value}")
    return folder


def run_in(release, until=None):
    """Runs the working directory's config.yaml. `release` is a folder that holds a package, or None for this one."""
    if release is None:
        jd.run(jd.RunConfig.read("config.yaml"), until)
        return
    program = f"import jaxdomain as jd; jd.TrainConfig().marked; jd.run(jd.RunConfig.read('config.yaml'), {until!r})"
    options = {name.upper(): str(jax.config.values[name]) for name in _INHERITED}
    subprocess.run([sys.executable, "-c", program], env=os.environ | options | {"PYTHONPATH": str(release)}, check=True)
