"""Lowers several methods into one program, in which they share their mutable buffers."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

from torch.export import ExportedProgram

from opkiln._executorch.fusion import fuse_ops
from opkiln._executorch.mapping import map_ops
from opkiln._executorch.quiet import quiet_dependencies
from opkiln._executorch.saving import CONSTANT_ALIGNMENT


def lower_methods(
    methods: Mapping[str, ExportedProgram], readers: Collection[str], constants: Mapping[str, Any]
) -> Any:
    """Returns the serialized program. The buffers that any method writes start with no values.

    ``readers`` names the methods that read a buffer which only another writes. XNNPACK would take
    that for a constant, so it gets only their linear layers.
    """
    with quiet_dependencies():
        from executorch import exir
        from executorch.backends.xnnpack.partition.config import LinearConfig
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.exir.passes import MemoryPlanningPass

    delegates = {
        name: [XnnpackPartitioner([LinearConfig] if name in readers else None)] for name in methods
    }
    config = exir.ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=True),
        run_reinplace_pass=True,
        constant_tensor_alignment=CONSTANT_ALIGNMENT,
        extract_delegate_segments=False,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", "Mutation on a buffer")
        programs = {name: map_ops(fuse_ops(program)) for name, program in methods.items()}
        edge = exir.to_edge_transform_and_lower(programs, None, delegates, dict(constants))
        return edge.to_executorch(config)
