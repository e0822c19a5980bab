"""The devices that a .pte can be exported for, and what of it stays on the CPU."""

from collections.abc import Sequence
from typing import NamedTuple

from opkiln._executorch.needs import Need
from opkiln._ops import registry


class Gpu(NamedTuple):
    delegate: str  # As in src/runtimes/executorch/delegate.h.
    title: str
    kernels: str  # As a declaration's devices have it.


GPUS = {"cuda": Gpu("OpkilnCuda", "CUDA", "cuda"), "metal": Gpu("OpkilnMetal", "Metal", "mps")}


def check_export_device(device: object) -> str:
    if device not in ("cpu", *GPUS):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'metal', got {device!r}")
    return str(device)


def left_on_cpu(needs: Sequence[Need]) -> dict[str, str]:
    """Of a program for a GPU: each operator and delegate that is not on it, and why."""
    names = {need.name for need in needs}
    gpu = next((it for it in GPUS.values() if it.delegate in names), None)
    if gpu is None:
        return {}
    declared = {f"{op.full_name}.out": op for op in registry.declarations()}
    served = {name.split("::")[0] for name, op in declared.items() if gpu.kernels in op.devices}
    reasons = {}
    for need in needs:
        if not need.is_registered or need.name == gpu.delegate:
            continue
        if "::" not in need.name:
            reasons[need.name] = "it is another delegate"
        elif (op := declared.get(need.name)) is None:
            reasons[need.name] = "it is no declared op"
        elif (library := need.name.split("::")[0]) not in served:
            reasons[need.name] = f"this build of {library} has no {gpu.title} kernels"
        elif gpu.kernels not in op.devices:
            reasons[need.name] = f"it has no {gpu.title} kernel"
        elif not need.is_delegated:
            reasons[need.name] = (
                "a call writes in place, has float64, lies in a branch, "
                "or has a size that is computed as it runs"
            )
    return reasons
