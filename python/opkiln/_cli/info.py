import argparse
import importlib.metadata
import platform

import torch

from opkiln._cli._common import limit_threads
from opkiln._kit.libraries import load_library
from opkiln._kit.reference import write_reference
from opkiln._ops import native, registry
from opkiln._version import __version__

_METAL_CAVEAT = (
    "The mps (Metal) kernels are tested in an emulator, and have never run on Apple hardware.\n"
    "On a Mac, `opkiln check --device mps` tests them."
)


def _executorch() -> str:
    try:
        registry.register_with_executorch()
    except ImportError as error:
        return f"unavailable: {error}"
    return importlib.metadata.version("executorch")


def _instruction_set() -> str:
    active, best = native.active_isa(), native.best_isa()
    if active != best:
        return f"{active} (set by OPKILN_ISA; this processor has {best})"
    if active == "reference":
        return "reference (a slow fallback: this processor has neither AVX2 nor NEON with dotprod)"
    return active


def _cpus() -> str:
    cpus = native.detect_cpus()
    facts = [f"allowed: {cpus.allowed}"]
    if cpus.performance_cores:
        facts.append(f"performance cores: {cpus.performance_cores}")
    if cpus.quota:
        facts.append(f"quota: {cpus.quota:g}")
    return ", ".join(facts)


def print_environment() -> None:
    facts = {
        "opkiln": __version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": torch.__version__,
        "executorch": _executorch(),
        "instruction set": _instruction_set(),
        "cpus": _cpus(),
        "threads": torch.get_num_threads(),
    }
    for name, value in facts.items():
        print(f"{name:16} {value}")


def run(options: argparse.Namespace) -> None:
    if options.reference is not None:
        print(write_reference(load_library(options.reference).name))
        return
    limit_threads()
    print_environment()
    ops = [op for op in registry.declarations() if not op.name.startswith("_")]
    width = max(len(op.full_name) for op in ops)
    print(f"\n{'op':{width}}  {'cpu':10} {'cuda':5} mps")
    for op in ops:
        cuda, mps = ("yes" if device in op.devices else "-" for device in ("cuda", "mps"))
        print(f"{op.full_name:{width}}  {op.cpu_kernel:10} {cuda:5} {mps}")
    print(f"\n{_METAL_CAVEAT}")
