"""Writes a module as a .pte."""

import contextlib
import logging
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from opkiln._base.files import PathLike, check_writable, replacing
from opkiln._executorch.inplace import functionalize_writes, keep_old_values
from opkiln._executorch.mapping import map_ops
from opkiln._executorch.signature import signature_methods
from opkiln._ops import native
from opkiln.vision._patch import traceable_batched_nms

# A cache line, so that a line of a tile is read in one access straight from a memory map.
CONSTANT_ALIGNMENT = 64


@contextlib.contextmanager
def quiet_dependencies() -> Iterator[None]:
    """ExecuTorch's imports warn of deprecations that a user can do nothing about."""
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


def export(
    module: torch.nn.Module,
    example_inputs: Sequence[Any] | torch.Tensor,
    path: PathLike,
    dynamic_shapes: Any = None,
    partitioners: Sequence[Any] | None = None,
) -> None:
    """Exports ``module`` to an ExecuTorch program. A failure leaves any old file whole.

    ``torch.erfinv`` and torchvision's nms and RoI ops, which ExecuTorch lacks, become opkiln's.

    Args:
        module: its ``forward`` becomes the program's.
        example_inputs: the arguments of ``forward``.
        path: the .pte to write.
        dynamic_shapes: as for ``torch.export.export``. Each dynamic size needs a maximum.
        partitioners: the delegates for ops that are not opkiln's. XNNPACK by default; ``[]`` leaves
            them to ExecuTorch's own kernels.
    """
    write_program(module, example_inputs, Path(path), dynamic_shapes, partitioners, {})


def write_program(
    module: torch.nn.Module,
    example_inputs: Sequence[Any] | torch.Tensor,
    path: Path,
    dynamic_shapes: Any,
    partitioners: Sequence[Any] | None,
    constants: Mapping[str, Any],
    caches: Collection[str] = (),
) -> None:
    """Each of ``constants`` becomes a method that returns it.

    ``caches`` names buffers that are written before they are read, so their values are not stored.
    """
    native.executorch_adapter()
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    check_writable(path)
    with quiet_dependencies():
        from executorch import exir
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    inputs = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else example_inputs
    # A program takes contiguous inputs, whatever the examples' strides were.
    inputs = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().contiguous(), tuple(inputs))
    with torch.no_grad(), traceable_batched_nms():
        exported = torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes)
    methods = signature_methods(exported) | dict(constants)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", "Mutation on a buffer")
        exported = functionalize_writes(map_ops(exported))
        delegates = [XnnpackPartitioner()] if partitioners is None else list(partitioners)
        edge = (
            exir.to_edge_transform_and_lower(exported, None, delegates, methods)
            if delegates
            else exir.to_edge(exported, methods)  # It traces the graph once less.
        )
        keep_old_values(edge.exported_program())
        buffers = edge.exported_program().graph_signature.inputs_to_buffers
        stored = [node for node, name in buffers.items() if name not in caches]
        program = edge.to_executorch(
            exir.ExecutorchBackendConfig(
                # Without this pass, a buffer that forward changes starts with arbitrary values.
                passes=[InitializedMutableBufferPass(stored)],
                run_reinplace_pass=bool(caches),
                constant_tensor_alignment=CONSTANT_ALIGNMENT,
            )
        )
    with replacing(path) as file:
        program.write_to_file(file)
