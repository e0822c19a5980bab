"""Every feature of a declaration, through PyTorch and through a .pte."""

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import opkiln
from opkiln._graph.executor import Executor
from opkiln._graph.graph import Value
from opkiln._graph.recorder import record
from opkiln._ops import registry
from support import Calls, needs_executorch, operators_in


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


def exported(module, inputs, folder, **options):
    module = module if isinstance(module, torch.nn.Module) else Calls(module)
    opkiln.export(module, inputs, folder / "model.pte", **options)
    return opkiln.load_program(folder / "model.pte")


def test_every_op_has_matching_schemas_and_descriptions(sample):
    def described(arguments):
        return [(it.name, str(it.real_type), it.default_value, it.is_write) for it in arguments]

    ops = registry.declarations()
    assert {"opkiln::linear", "sample::affine"} <= {op.full_name for op in ops}
    for op in ops:
        plain, out = op.packet.default._schema, op.packet.out._schema
        assert described(plain.arguments) == described(out.arguments[: len(op.inputs)]), out
        results = out.arguments[len(op.inputs) :]
        assert all(it.kwarg_only and it.is_write for it in results), out
        assert len(results) == len(plain.returns) == len(out.returns) == len(op.outputs) > 0, out
        assert [it.name for it in plain.arguments] == [arg.name for arg in op.inputs]
        assert op.doc.strip(), op.full_name
        assert [arg.name for arg in op.args if not arg.doc.strip()] == [], op.full_name


def test_optionals_scalars_and_choices(sample):
    x, bias = torch.randn(2, 3), torch.randn(3)
    assert_close(sample.affine(x, 2), x * 2)
    assert_close(sample.affine(x.T, 2, None, -3), x.T * 2 - 3)
    assert_close(sample.affine(x, 2, bias, sign="minus", doubled=True), x * -4 + bias)
    assert_close(sample.affine.out(x, 2, out=torch.empty(0)), x * 2)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_real_and_fake_kernels_name_the_wrong_argument(sample, device):
    x = torch.ones(2, 3, device=device)
    for options, message in [
        ({"bias": x[0, :2]}, r"bias must have shape \[C\]"),
        ({"bias": x[0].half()}, "bias must be float32"),
        ({"shift": 10}, "shift must be from -9 to 9, got 10"),
        ({"sign": "both"}, r"sign must be one of plus\|minus"),
    ]:
        with pytest.raises(RuntimeError, match=f"sample::affine: {message}"):
            sample.affine(x, 1, **options)


def test_opcheck(sample):
    x = torch.randn(4, 3, requires_grad=True)
    for op, arguments in [
        (sample.affine, (x, 2.0, torch.randn(3, requires_grad=True), 1, "minus")),
        (sample.positives, (torch.randn(9, requires_grad=True),)),
        (sample.fill, (torch.tensor(3.0), [2, 3], torch.float16)),
        (sample.accumulate, (torch.ones(3), torch.randn(3))),
        (sample.store, (torch.zeros(8, 3), x.detach(), 2)),
    ]:
        torch.library.opcheck(op.default, arguments)


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_gradients(sample, wrap):
    def ours(x, bias):
        return sample.positives(sample.affine(x, 3, bias, sign="minus").flatten())[0].square().sum()

    inputs = [torch.randn(4, 3, requires_grad=True), torch.randn(3, requires_grad=True)]
    expected = (inputs[0] * -3 + inputs[1]).relu().square().sum()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        actual = wrap(ours)(*inputs)
    assert_close(torch.autograd.grad(actual, inputs), torch.autograd.grad(expected, inputs))


def test_a_missing_gradient_is_an_error(sample):
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="has no gradient for grad_y"):
        sample.affine_backward(x, 2).sum().backward()


def test_mutation_is_seen_by_autograd(sample):
    total, weight = torch.ones(3), torch.ones(3, requires_grad=True)
    product = (total * weight).sum()
    sample.accumulate(total, torch.ones(3))
    assert total._version > 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()

    before = sample.accumulate(total[:2], weight[:2])
    assert total.tolist() == [3, 3, 2]
    for result in (before, total):
        with pytest.raises(RuntimeError, match="sample::accumulate writes to an argument"):
            result.sum().backward()
    with pytest.raises(RuntimeError, match="leaf"):
        sample.accumulate(weight, torch.ones(3))
    assert weight.tolist() == [1, 1, 1]

    with torch.inference_mode():
        cache = torch.zeros(2, 1)
        assert sample.store(cache, torch.ones(1, 1), 1).numel() == 0
    assert cache.tolist() == [[0], [1]]


def test_compiled_mutation_and_symbolic_integers(sample):
    def step(cache, total, rows, start):
        sample.store(cache, rows, start)
        filled = sample.fill(total[0], [rows.shape[0], 1], torch.float32)
        return sample.accumulate(total, cache.sum(0)), filled

    step_compiled = compiled(step, dynamic=True)
    ours, theirs = ([torch.zeros(9, 4), torch.ones(4)] for _ in range(2))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for start, count in [(2, 2), (5, 3)]:
            rows = torch.randn(count, 4)
            assert_close(step_compiled(*ours, rows, start), step(*theirs, rows, start))
            assert_close(ours, theirs)


@needs_executorch
def test_every_kind_of_argument_in_a_program(sample, tmp_path):
    def model(x, bias):
        y = sample.affine(sample.affine(x, 2), 0.5, bias, -1, "minus", True)
        return *sample.positives(y.flatten()), sample.fill(bias[0], [x.shape[0], 2], torch.float16)

    bias = torch.randn(3)
    shapes = [({0: Dim("rows", max=8)}, None)]
    program = exported(model, (torch.randn(4, 3), bias), tmp_path, dynamic_shapes=shapes)
    for x in (torch.randn(7, 3), torch.full((2, 3), 9.0), torch.full((8, 3), -9.0)):
        assert_close(program(x, bias), list(model(x, bias)))


def test_lists_of_tensors(sample):
    parts = [torch.randn(3, 2).T, torch.randn(0, 3), torch.randn(4, 3, requires_grad=True)]
    biases = (torch.ones(3), torch.arange(6.0)[::2])
    joined, firsts = sample.join(parts, biases)
    assert_close(joined, torch.cat(parts) + sum(biases))
    assert firsts.tolist() == [0, 6, 6]
    assert_close(torch.autograd.grad(joined, parts[2], joined)[0], joined[2:])
    assert_close(compiled(sample.join, dynamic=True)(parts)[0], torch.cat(parts))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_wrong_list_is_named(sample, device):
    x = torch.ones(2, 3, device=device)
    for arguments, message in [
        (([x, x.T],), r"parts must have shape \[\*M, C\].*got \[3, 2\]"),
        (([x, x[0]],), r"parts must have shape \[\*M, C\], got \[3\]"),
        (([x, x.half()],), "parts must be float32, got float16"),
        (([x], []), "biases must .* 1 to 4096 tensors, got 0"),
        (([x] * 4097,), "parts must .* 1 to 4096 tensors, got 4097"),
    ]:
        with pytest.raises(RuntimeError, match=f"sample::join: {message}"):
            sample.join(*arguments)


@needs_executorch
def test_lists_in_a_program_and_in_a_graph(sample, tmp_path):
    from opkiln._executorch.graph_writer import write_graph

    rows, bias = torch.randn(2, 3), torch.randn(3)

    def model(x):
        doubled = sample.affine(x, 2)
        # `doubled` is read only through a list, and must outlive the result between.
        return sample.join([doubled, rows, sample.affine(x, 3), x], [bias])

    x = torch.randn(5, 3)
    shapes = [({0: Dim("rows", max=8)},)]
    program = exported(model, (torch.randn(4, 3),), tmp_path, dynamic_shapes=shapes)
    assert_close(program(x), list(model(x)))
    graph = record(model, [Value((8, 3), torch.float32)])
    assert_close(Executor(graph, x.device).prepare(x)(), list(model(x)))
    write_graph(graph, tmp_path / "graph.pte", {})
    assert_close(opkiln.load_program(tmp_path / "graph.pte")(x), list(model(x)))


class Cached(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(3, 3)
        self.register_buffer("cache", torch.zeros(8, 3))
        self.register_buffer("total", torch.ones(3))

    def forward(self, x, start):
        rows = self.project(x)
        torch.ops.sample.store(self.cache, rows, start.item())
        before = torch.ops.sample.accumulate(self.total, rows.sum(0))
        return self.project(before), self.cache * before


@needs_executorch
@pytest.mark.parametrize("partitioners", [None, []], ids=["xnnpack", "plain"])
def test_a_program_writes_to_buffers_without_copying_them(sample, tmp_path, partitioners):
    model = Cached()
    inputs = (torch.randn(2, 3), torch.tensor(0))
    shapes = ({0: Dim("rows", max=4)}, None)
    program = exported(model, inputs, tmp_path, dynamic_shapes=shapes, partitioners=partitioners)
    copies = {"aten::copy", "aten::copy_", "aten::clone", "dim_order_ops::_to_dim_order_copy"}
    assert not copies & operators_in(tmp_path / "model.pte")
    with torch.no_grad():
        for start, count in [(0, 3), (3, 1), (4, 4)]:
            inputs = (torch.randn(count, 3), torch.tensor(start))
            assert_close(program(*inputs), list(model(*inputs)))
    with pytest.raises(RuntimeError, match="sample::store: cache is full"):
        program(torch.randn(2, 3), torch.tensor(7))


class ReadsOldValues(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(4))

    def forward(self, x):
        old, copy = self.total * x, x.clone()
        before = torch.ops.sample.accumulate(self.total, x)
        torch.ops.sample.accumulate(copy, before)
        torch.ops.sample.accumulate(self.total[:2], x[2:])
        return old + before + copy * x


@needs_executorch
def test_a_delegate_that_runs_after_a_write_still_reads_the_old_value(sample, tmp_path):
    from executorch import exir
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    model, x = ReadsOldValues(), torch.randn(4)
    functional = opkiln.passes.functionalize_writes(torch.export.export(model, (x,)))
    edge = exir.to_edge_transform_and_lower(functional, partitioner=[XnnpackPartitioner()])
    opkiln.passes.keep_old_values(edge.exported_program())
    config = exir.ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(["total"])])
    (tmp_path / "model.pte").write_bytes(edge.to_executorch(config).buffer)
    program = opkiln.load_program(tmp_path / "model.pte")
    for _ in range(3):
        assert_close(program(x), [model(x)])
