"""Writes a module as a .pte."""

import functools
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from opkiln._base.files import PathLike, check_writable
from opkiln._executorch.branches import copy_branch_results, has_branches
from opkiln._executorch.convolutions import batches_of, quantize_convolutions, without_star_args
from opkiln._executorch.devices import check_export_device
from opkiln._executorch.failures import explaining
from opkiln._executorch.fusion import fuse_ops
from opkiln._executorch.inference import contiguous_copy, for_inference
from opkiln._executorch.inplace import functionalize_writes, keep_old_values
from opkiln._executorch.mapping import map_ops
from opkiln._executorch.quiet import quiet_dependencies as quiet_dependencies
from opkiln._executorch.saving import CONSTANT_ALIGNMENT, save_program
from opkiln._executorch.signature import Signature
from opkiln._executorch.trial import Trial
from opkiln._executorch.xnnpack import pad_empty_batches, xnnpack_partitioner
from opkiln._ops import native, torch_internals
from opkiln.vision._tracing import traceable_detectors


def export(
    module: torch.nn.Module,
    example_inputs: Sequence[Any] | torch.Tensor,
    path: PathLike,
    dynamic_shapes: Any = None,
    partitioners: Sequence[Any] | None = None,
    *,
    device: str = "cpu",
    check: bool = True,
    fuse: bool = True,
    calibration: Any = None,
) -> None:
    """Exports ``module``, as it computes in eval mode, to an ExecuTorch program.

    An op that ExecuTorch lacks, such as ``sort`` or ``nms``, becomes the one that stands for it.
    A module that can't be exported is a ValueError, and any old file stays whole.

    Args:
        module: its ``forward`` becomes the program's. It is left as it was.
        example_inputs: the arguments of ``forward``.
        path: the .pte to write.
        dynamic_shapes: as for ``torch.export.export``. Each dynamic size needs a maximum.
        partitioners: the delegates for ops that are not opkiln's. XNNPACK by default; ``[]`` leaves
            them to ExecuTorch's own kernels.
        device: with ``"cuda"`` or ``"metal"``, declared ops go to opkiln's delegate, which runs
            them on that GPU, or on the CPU where there is none. Exporting needs no GPU.
        check: whether to run the program on the examples first, and refuse it unless it gives the
            module's results.
        fuse: whether attention, norms, low-bit layers' activations and the float layers that are
            slow in XNNPACK become opkiln's ops, which a runtime then needs. With another delegate
            in ``partitioners`` they never do.
        calibration: typical inputs, as an iterable of tensors or of tuples of arguments. With it,
            convolutions run in int8 in XNNPACK.
    """
    arguments = (module, example_inputs, Path(path), dynamic_shapes, partitioners)
    place = check_export_device(device)
    write_program(*arguments, {}, device=place, check=check, fuse=fuse, calibration=calibration)


def write_program(
    module: torch.nn.Module,
    example_inputs: Sequence[Any] | torch.Tensor,
    path: Path,
    dynamic_shapes: Any,
    partitioners: Sequence[Any] | None,
    constants: Mapping[str, Any],
    caches: Collection[str] = (),
    device: str = "cpu",
    check: bool = True,
    fuse: bool = True,
    calibration: Any = None,
) -> None:
    """Exports as ``export`` does. Each of ``constants`` becomes a method that returns it.

    ``caches`` names buffers that are written before they are read, so their values are not stored.
    """
    native.executorch_adapter()
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    check_writable(path)
    with quiet_dependencies():
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    delegates = [xnnpack_partitioner()] if partitioners is None else list(partitioners)
    has_other_delegates = not all(isinstance(it, XnnpackPartitioner) for it in delegates)
    if calibration is not None and (has_other_delegates or not delegates):
        raise ValueError("calibration is for XNNPACK, so partitioners must be only that")
    batches = None if calibration is None else batches_of(calibration)
    if device != "cpu":
        with quiet_dependencies():
            from opkiln._executorch.partitioner import OpkilnPartitioner

        delegates.insert(0, OpkilnPartitioner(device))
    inputs = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else example_inputs
    # Copies, since export would also take one tensor that is given twice for one input.
    inputs = torch_internals.tree_map_only(torch.Tensor, contiguous_copy, tuple(inputs))
    if device == "cuda":
        _check_on_cpu(module, inputs)
    name = type(module).__name__
    trace = functools.partial(torch.export.export, module, inputs, dynamic_shapes=dynamic_shapes)
    with for_inference(module):
        with traceable_detectors(), explaining(f"torch.export can't trace {name}", trace=trace):
            exported = trace()
        if batches is not None:
            with explaining(f"can't calibrate {name}", exported):
                shapes = without_star_args(module, dynamic_shapes)
                exported = quantize_convolutions(exported, batches, inputs, shapes)
        signature = Signature(exported, dynamic_shapes)
        methods = signature.methods() | dict(constants)
        with explaining(f"ExecuTorch can't lower {name}", exported):
            program = fuse_ops(exported) if fuse and not has_other_delegates else exported
            serialized, mutated = _lower(program, delegates, has_other_delegates, methods, caches)
        if check:
            smallest = signature.smallest_shapes()
            Trial(module, inputs, exported, smallest, mutated, has_other_delegates).run(
                serialized, path
            )
        save_program(serialized, path)


def _check_on_cpu(module: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
    """A trace would record their device, and a program's own tensors are all on the CPU."""
    for tensor in (*module.parameters(), *module.buffers(), *torch_internals.tree_leaves(inputs)):
        if isinstance(tensor, torch.Tensor) and not tensor.is_cpu:
            raise ValueError(
                f"module and example_inputs must be on the CPU, even with device='cuda'; "
                f"got a tensor on {tensor.device}"
            )


def _lower(
    exported: ExportedProgram,
    delegates: list[Any],
    has_other_delegates: bool,
    methods: Mapping[str, Any],
    caches: Collection[str],
) -> tuple[Any, list[str]]:
    """Returns the serialized program, and the names of the buffers that it writes to."""
    with quiet_dependencies():
        from executorch import exir
        from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", "Mutation on a buffer")
        exported = functionalize_writes(map_ops(exported))
        if delegates and not has_branches(exported):
            edge = exir.to_edge_transform_and_lower(exported, None, delegates, methods)
        else:
            # That would keep a linear layer whole for a delegate, which can't take one in a branch.
            edge = exir.to_edge(exported, methods)
            for delegate in delegates:
                edge = edge.to_backend(delegate)
        pad_empty_batches(edge.exported_program())
        keep_old_values(edge.exported_program())
        copy_branch_results(edge.exported_program())
        signature = edge.exported_program().graph_signature
        mutated = list(signature.buffers_to_mutate.values())
        stored = [node for node, name in signature.inputs_to_buffers.items() if name not in caches]
        config = exir.ExecutorchBackendConfig(
            # Without this pass, a buffer that forward changes starts with arbitrary values.
            passes=[InitializedMutableBufferPass(stored)],
            run_reinplace_pass=bool(caches),
            constant_tensor_alignment=CONSTANT_ALIGNMENT,
            # XNNPACK's graphs hold no weights, so they go inside what the checksum covers.
            extract_delegate_segments=has_other_delegates,
        )
        return edge.to_executorch(config), mutated
