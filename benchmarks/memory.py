"""Compiles the paper's configs and the largest wide preset for a v5e:2x4 slice, as `plan` does: make plan"""

import pathlib
import tempfile

from common import accelerator_configs

from jaxdomain.hardware.plan import plan

NAMES = ("paper_24m", "paper_330m", "paper_330m_fsdp", "default_330m_wide")


def main() -> None:
    fits = True
    with tempfile.TemporaryDirectory() as folder:
        configs = accelerator_configs(pathlib.Path(folder))
        for name in NAMES:
            for stage in plan(configs[name], "v5e:2x4", search=False):
                print(name, stage, flush=True)
                fits &= stage.fits
    raise SystemExit(0 if fits else "A shipped config does not fit.")


if __name__ == "__main__":
    main()
