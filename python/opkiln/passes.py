"""The steps that :func:`opkiln.export` adds to ExecuTorch's own, for a pipeline of your own::

program = passes.fuse_ops(torch.export.export(model, inputs))
program = passes.functionalize_writes(passes.map_ops(program))
edge = to_edge_transform_and_lower(program, partitioner=[...])
passes.keep_old_values(edge.exported_program())
passes.copy_branch_results(edge.exported_program())
"""

from opkiln._executorch.branches import copy_branch_results
from opkiln._executorch.fusion import fuse_ops
from opkiln._executorch.inplace import functionalize_writes, keep_old_values
from opkiln._executorch.mapping import map_ops

__all__ = ["copy_branch_results", "functionalize_writes", "fuse_ops", "keep_old_values", "map_ops"]
