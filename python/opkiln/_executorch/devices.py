"""The devices that a .pte can be exported for, and what of it stays on the CPU."""

from collections.abc import Sequence

from opkiln._executorch.needs import Need
from opkiln._ops import registry

METAL_DELEGATE = "OpkilnMetal"  # As in src/runtimes/executorch/delegate.h.


def check_export_device(device: object) -> str:
    if device == "cuda":
        raise ValueError(
            "device must be 'cpu' or 'metal': a .pte can't run on CUDA, where opkiln needs PyTorch"
        )
    if device not in ("cpu", "metal"):
        raise ValueError(f"device must be 'cpu' or 'metal', got {device!r}")
    return str(device)


def left_on_cpu(needs: Sequence[Need]) -> dict[str, str]:
    """Of a program for Metal: each operator and delegate that is not on the GPU, and why."""
    if all(need.name != METAL_DELEGATE for need in needs):
        return {}
    declared = {f"{op.full_name}.out": op for op in registry.declarations()}
    reasons = {}
    for need in needs:
        if not need.is_registered or need.name == METAL_DELEGATE:
            continue
        if "::" not in need.name:
            reasons[need.name] = "it is another delegate"
        elif (op := declared.get(need.name)) is None:
            reasons[need.name] = "it is no declared op"
        elif "mps" not in op.devices:
            reasons[need.name] = "it has no Metal kernel"
        elif not need.is_delegated:
            reasons[need.name] = (
                "a call writes in place, has float64, lies in a branch, "
                "or has a size that is computed as it runs"
            )
    return reasons
