"""Recording, storing and running a graph of any declared ops."""

import itertools

import pytest
import torch

import opkiln
from opkiln._graph.executor import Executor
from opkiln._graph.graph import Value
from opkiln._graph.recorder import NotRecordable, record
from opkiln._ops import ops
from support import needs_executorch

CPU = torch.device("cpu")


def floats(*shape):
    return Value(shape, torch.float32)


@pytest.fixture
def function(sample):
    """Every kind of argument, a constant, a size that the data decides, and state."""
    bias = torch.randn(8)

    def run(x, value, total):
        shifted = sample.affine(x, 2, bias, sign="minus", doubled=True)
        before = sample.accumulate(total, shifted)
        return *sample.positives(before), sample.fill(value, [2, 3], torch.bfloat16)

    return run


def test_a_graph_gives_what_its_function_gives(function):
    executor = Executor(record(function, [floats(8), floats()], [floats(8)]), CPU)
    x, value, total = torch.empty(8), torch.tensor(3.0), torch.zeros(8)
    run, expected_total = executor.prepare(x, value, total), torch.zeros(8)
    for _ in range(4):
        x.normal_()
        expected = function(x, value, expected_total)
        torch.testing.assert_close(run(), list(expected), rtol=0, atol=0)
        assert torch.equal(total, expected_total)


@needs_executorch
def test_the_same_graph_becomes_a_program(sample, tmp_path):
    from opkiln._executorch.graph_writer import write_graph

    def function(x, value):
        return *sample.positives(sample.affine(x, 2)), sample.fill(value, [2, 3], torch.float16)

    write_graph(record(function, [floats(8), floats()]), tmp_path / "graph.pte", {})
    inputs = torch.randn(5), torch.tensor(3.0)
    found = opkiln.load_program(tmp_path / "graph.pte")(*inputs)
    torch.testing.assert_close(found, list(function(*inputs)), rtol=0, atol=0)


def test_sizes_follow_the_inputs_up_to_the_recorded_ones(device):
    weight = opkiln.quantize_weight(torch.randn(64, 32, device=device))
    layer = opkiln.QuantizedLinear(weight, activations="float")
    graph = record(lambda x: ops._swiglu(layer(x)), [floats(9, 32)])
    executor = Executor(graph, weight.device)
    for tokens in (9, 0, 1):
        x = torch.randn(tokens, 32, device=device)
        assert torch.equal(executor.prepare(x)()[0], ops._swiglu(layer(x)))
    # On CUDA the gate is folded into the product, whose result is then half as wide.
    sizes = "2560 bytes.* 2304" if weight.device.type == "cpu" else "1280 bytes.* 1152"
    with pytest.raises(RuntimeError, match=f"linear: y needs {sizes}"):
        executor.prepare(torch.randn(10, 32, device=device))()
    with pytest.raises(RuntimeError, match="linear: x must have shape"):
        executor.prepare(torch.randn(1, 31, device=device))()


def test_results_share_memory_only_once_they_are_dead():
    def function(x):
        first = x = ops._scale(x, 2.0, torch.float32)
        for _ in range(50):
            x = ops._scale(x, 1.0, torch.float32)
        return ops._concatenate(first, x)

    graph = record(function, [floats(64)])
    assert graph.memory_plan.nbytes == (3 + 2) * 256
    for call in graph.calls[1:]:
        used = [it for it in (*call.operands, *call.results) if isinstance(it, Value)]
        offsets = [graph.memory_plan.offsets[it] for it in used]
        assert all(abs(a - b) >= 256 for a, b in itertools.combinations(offsets, 2))


def test_what_a_graph_cannot_hold_is_refused(sample):
    held = torch.zeros(8)
    for function, message in [
        (torch.sin, "sin is no declared op"),
        (lambda x: x or x, "branches on a tensor"),
        (lambda x: sample.accumulate(held, x), "writes to total, which is not the graph's state"),
    ]:
        with pytest.raises(NotRecordable, match=message):
            record(function, [floats(8)])


def test_the_glue_ops_match_torch():
    x, other, rows = torch.randn(7, 5).half(), torch.randn(7, 3).half(), torch.tensor([[6, 0, 6]])
    assert torch.equal(ops._take_rows(x, rows), x[rows])
    assert torch.equal(ops._concatenate(x, other), torch.cat([x, other], 1))
    assert torch.equal(ops._add(x, x.flip(0)), x + x.flip(0))
    assert torch.equal(ops._scale(x, 0.3, torch.bfloat16), (x.float() * 0.3).bfloat16())
    assert [it.tolist() for it in ops._one_sequence(rows)] == [[6, 0, 6], [2]]
    with pytest.raises(RuntimeError, match="indices must be from 0 to 6, got 7"):
        ops._take_rows(x, rows + 1)
