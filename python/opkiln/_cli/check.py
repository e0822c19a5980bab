import argparse
import platform
from pathlib import Path

import torch

from opkiln._cli.info import print_environment
from opkiln._executorch.needs import find_needs
from opkiln._kit.libraries import load_library
from opkiln._ops import registry
from opkiln._testing.call import is_present
from opkiln._testing.device import judge

_FAILURES_SHOWN = 3  # For each op.


def run(options: argparse.Namespace) -> int:
    for library in options.ops:
        load_library(library)
    return _check_device(options.device) if options.device else _check_program(options.program)


def _check_program(path: Path) -> int:
    needs = find_needs(path)
    width = max((len(need.name) for need in needs), default=0)
    for need in needs:
        print(f"{need.name:{width}}  {'ok' if need.is_registered else f'MISSING: {need.remedy}'}")
    missing = sum(not need.is_registered for need in needs)
    print(f"{path} needs {len(needs)} operators and delegates; missing: {missing}")
    return 1 if missing else 0


def _describe(device: str) -> str:
    if device == "cuda":
        major, minor = torch.cuda.get_device_capability()
        return f"{torch.cuda.get_device_name()}, sm_{major}{minor}, CUDA {torch.version.cuda}"
    processor = torch.backends.mps.get_name() if device == "mps" else _processor()
    return f"{processor}, {platform.platform()}"


def _processor() -> str:
    facts = Path("/proc/cpuinfo")
    lines = facts.read_text().splitlines() if facts.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def _check_device(device: str) -> int:
    ops = registry.declarations()
    if not is_present(device):
        raise RuntimeError(f"--device {device}: torch {torch.__version__} finds no such device")
    if not any(device in op.devices for op in ops):
        raise RuntimeError(f"--device {device}: this build of opkiln has no {device} kernels")
    print_environment()
    print(f"{device:16} {_describe(device)}\n")
    width = max(len(op.full_name) for op in ops)
    passed = failed = 0
    for op in ops:
        # The name goes first, so that the report shows which op it was if one kills the process.
        print(f"{op.full_name:{width}}  ", end="", flush=True)
        verdict = judge(op, device)
        print(verdict.note, *verdict.failures[:_FAILURES_SHOWN], sep="\n    ", flush=True)
        failed += bool(verdict.failures)
        passed += verdict.calls > 0 and not verdict.failures
    print(
        f"\n{passed} ops passed on {device}, {failed} failed, {len(ops) - passed - failed} not run"
    )
    return 1 if failed else 0
