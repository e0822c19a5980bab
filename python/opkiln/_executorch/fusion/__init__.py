"""Finds attention, norms and activations in any module's graph, and puts fused ops in their place.

Each pass builds its op from the inputs of what it matched, and replaces only the last node. Any
other node that something still reads is left to run, so sharing can cost time but never a result.
"""

from torch.export import ExportedProgram

from opkiln._executorch.fusion.attention import fuse_attention
from opkiln._executorch.fusion.float_layers import is_slow_in_xnnpack, replace_float_layers
from opkiln._executorch.fusion.linears import fuse_activations, join_projections
from opkiln._executorch.fusion.norms import fuse_norms
from opkiln._executorch.fusion.patterns import aten
from opkiln._executorch.fusion.rewriter import Rewriter
from opkiln._ops import ops, torch_internals

# Every pattern but a float layer has one of these.
_ANCHORS = {
    *(aten.scaled_dot_product_attention, aten.softmax),
    *(aten.layer_norm, aten.rms_norm, aten.rsqrt, ops.linear),
}
_FUSED = [
    it.default
    for it in (
        *(ops._sdpa, ops._layer_norm, ops._rms_norm, ops._linear_activation, ops._swiglu),
        *(ops._conv3x3, ops._dense_linear),
    )
]
# What these give depends on the strides of their input, which a fused op's result may not have.
_READ_STRIDES = {aten.as_strided, aten.as_strided_, aten.as_strided_scatter, aten.sym_stride}


def fuse_ops(program: ExportedProgram) -> ExportedProgram:
    """Returns ``program`` with opkiln's fused attention, norms, products and convolutions.

    ``opkiln.export`` does this by itself. In your own pipeline, call it before ``to_edge``.
    """
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"program must be an ExportedProgram, got {type(program).__name__}")
    found = {getattr(node.target, "overloadpacket", None) for node in program.graph.nodes}
    has_work = found & _ANCHORS or any(map(is_slow_in_xnnpack, program.graph.nodes))
    if not has_work or found & _READ_STRIDES:
        return program
    # A new graph, where no op writes to a tensor between two nodes of a pattern.
    with torch_internals.functionalizing_without_views():
        rewriter = Rewriter(program.run_decompositions({}))
    passes = fuse_attention, join_projections, fuse_activations, fuse_norms, replace_float_layers
    for rewrite in passes:
        rewrite(rewriter)
        # PyTorch counts attention as random, for its dropout, and by default keeps such calls.
        rewriter.graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
    return rewriter.finish() if rewriter.calls(*_FUSED) else program
