import argparse
import platform
from pathlib import Path

import torch

from opkiln._bench.delegate import MOST_DIFFERENCE, time_devices
from opkiln._cli.info import print_environment
from opkiln._executorch.devices import left_on_cpu
from opkiln._executorch.needs import find_needs
from opkiln._kit.libraries import load_library
from opkiln._models.shapes import named_config
from opkiln._ops import registry
from opkiln._testing.call import is_present
from opkiln._testing.device import judge

_FAILURES_SHOWN = 3  # For each op.
_SHAPE, _PROMPT_TOKENS, _NEW_TOKENS = "SmolLM2-135M", 512, 64


def run(options: argparse.Namespace) -> int:
    for library in options.ops:
        load_library(library)
    return _check_device(options.device) if options.device else _check_program(options.program)


def _check_program(path: Path) -> int:
    needs = find_needs(path)
    width = max((len(need.name) for need in needs), default=0)
    reasons = left_on_cpu(needs)
    for need in needs:
        verdict = "ok" if need.is_registered else f"MISSING: {need.remedy}"
        place = f", on the CPU: {reasons[need.name]}" if need.name in reasons else ""
        print(f"{need.name:{width}}  {verdict}{place}")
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
    is_model_right = device != "mps" or _check_delegate()
    return 0 if is_model_right and not failed else 1


def _check_delegate() -> bool:
    heading = f"\nA .pte of {_SHAPE}'s shape at 4 bits, with a prompt of {_PROMPT_TOKENS} tokens"
    try:
        timings = time_devices(named_config(_SHAPE), _PROMPT_TOKENS, _NEW_TOKENS)
    except (ImportError, UserWarning) as reason:
        print(f"{heading} was not run: {reason}")
        return True
    print(f"{heading}, in tokens/s:")
    for device, (prefill, decode, _) in timings.items():
        print(f"{device:16} prefill {prefill:.0f}, decode {decode:.1f}")
    is_right = (difference := timings["metal"].difference) < MOST_DIFFERENCE
    print(f"Their logits differ by {difference:.1%}: {'ok' if is_right else 'FAILED'}")
    return is_right
