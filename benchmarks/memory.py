"""Compiles every preset as `plan` does: python benchmarks/memory.py TOPOLOGY [CONFIG ...]"""

import argparse
import pathlib
import tempfile

from common import accelerator_configs

from jaxdomain.hardware.plan import plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topology", help="such as h100:8 or v5e:2x4")
    parser.add_argument("names", nargs="*", metavar="CONFIG", help="such as default_24m_wide_visits; by default all")
    arguments = parser.parse_args()
    fits = True
    with tempfile.TemporaryDirectory() as folder:
        configs = accelerator_configs(pathlib.Path(folder))
        if unknown := set(arguments.names) - configs.keys():
            parser.error(f"there is no config {unknown.pop()}; choose from: {', '.join(configs)}")
        for name in arguments.names or configs:
            for stage in plan(configs[name], arguments.topology, search=False):
                print(name, stage, flush=True)
                fits &= stage.fits
    raise SystemExit(0 if fits else "A shipped config does not fit.")


if __name__ == "__main__":
    main()
