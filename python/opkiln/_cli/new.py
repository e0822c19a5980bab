import argparse
from pathlib import Path

from opkiln._kit.project import create_project


def run(options: argparse.Namespace) -> None:
    folder = create_project(options.name, Path())
    print(f"Wrote {folder}/. Its op is in {folder}/ops/scale.cpp. To build and test it:\n")
    print(f'  pip install --no-build-isolation "./{folder}[test]"')
    print(f"  pytest {folder}")
