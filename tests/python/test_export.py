"""An exported program gives its module's inference results, or is refused."""

import re

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import opkiln
from support import Calls, needs_executorch, run_runner, runner_outputs, save_npy

pytestmark = needs_executorch


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pte"


def exported(path, module, inputs, shapes=None, **settings):
    module = module if isinstance(module, nn.Module) else Calls(module)
    shapes = (shapes,) if shapes and isinstance(module, Calls) else shapes
    opkiln.export(module, inputs, path, shapes, **{"partitioners": []} | settings)
    return opkiln.load_program(path)


def test_it_exports_in_eval_mode_and_leaves_the_module_as_it_was(path):
    layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Dropout().eval())
    layers.to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 6, 6).contiguous(memory_format=torch.channels_last)
    before = {name: value.clone() for name, value in layers.state_dict().items()}
    program = exported(path, layers, (x,), partitioners=None)
    assert [layer.training for layer in layers] == [True, True, True, False]
    assert_close(dict(layers.state_dict()), before, rtol=0, atol=0, check_stride=True)
    assert_close(program(x), [layers.eval()(x)])
    assert_close(runner_outputs(path, [x]), [layers(x)])


def test_the_trial_does_not_advance_a_modules_state(path):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(2))

        def forward(self, x):
            return self.total.add_(x) * 2

    counter, x = Counter(), torch.ones(2)
    program = exported(path, counter, (x,))
    assert_close([program(x)[0] for _ in range(2)], [counter(x) for _ in range(2)])


def test_each_constraint_on_a_size_is_checked_in_both_runners(path):
    rows, half = Dim("rows", min=3, max=9), Dim("half", max=4)
    shapes = ({0: rows}, {0: rows, 1: 2 * half})
    program = exported(path, lambda a, b: a + b.sum(1), (torch.ones(4), torch.ones(4, 4)), shapes)
    assert program(torch.ones(3), torch.ones(3, 2))[0].tolist() == [3, 3, 3]
    for a, b, message in [
        ((2,), (2, 4), "inputs_0.shape[0] >= 3"),
        ((4,), (4, 3), "inputs_1.shape[1] % 2 == 0"),
        ((4,), (5, 4), "inputs_1.shape[0] == inputs_0.shape[0]"),
    ]:
        inputs = torch.ones(a), torch.ones(b)
        with pytest.raises(ValueError, match="was exported for") as caught:
            program(*inputs)
        files = [save_npy(path.with_name(f"{i}.npy"), x) for i, x in enumerate(inputs)]
        assert message in str(caught.value) and message in run_runner(path, *files).stderr


def test_each_size_keeps_its_own_minimum(path):
    shapes = [{0: Dim("a", min=1, max=9)}, {0: Dim("b", max=9)}, {0: 4 * Dim("c", min=2, max=9)}]
    shapes, inputs = (*shapes, {0: Dim("d", min=2, max=9)}), (torch.ones(8),) * 4
    program = exported(path, lambda *xs: torch.cat(xs), inputs, shapes)
    least = [1, 0, 8, 2]
    assert len(program(*map(torch.ones, least))[0]) == 11
    for index, size in ((0, 0), (2, 4), (3, 1)):
        with pytest.raises(ValueError, match=f">= {least[index]}"):
            program(*map(torch.ones, [*least[:index], size, *least[index + 1 :]]))


def test_what_the_model_assumes_of_an_automatic_size_is_checked(path):
    def function(x):
        return x * 2 if x.shape[0] % 3 == 1 else x

    program = exported(path, function, (torch.ones(7),), ({0: Dim.AUTO(max=20)},))
    assert_close(program(torch.ones(4)), [torch.full((4,), 2.0)])
    with pytest.raises(ValueError, match=r"has shape \[5\], but"):
        program(torch.ones(5))


def test_a_branch_for_a_size_of_one_is_refused_or_excluded(path):
    def function(x):
        return x if x.shape[0] == 1 else x * 2

    with pytest.raises(ValueError, match="give its Dim min=2"):
        exported(path, function, (torch.ones(3),), ({0: Dim("n", max=8)},))
    program = exported(path, function, (torch.ones(3),), ({0: Dim("n", min=2, max=8)},))
    with pytest.raises(ValueError, match=">= 2"):
        program(torch.ones(1))


def test_one_tensor_may_be_the_example_of_two_inputs_and_a_number_is_fixed(path):
    x = torch.ones(2)
    program = exported(path, lambda a, b, scale: a - b * scale, (x, x, 1e-5))
    assert_close(program(x * 3, x * 1e5, 1e-5), [x * 2])
    with pytest.raises(ValueError, match=r"input 2.* was exported as the constant"):
        program(x, x, 2e-5)


def test_two_conds(path):
    def function(x):
        first = torch.cond(x.sum() > 0, lambda v: v * 3, lambda v: v * 2, (x,))
        return first, torch.cond(x[0] > 0, lambda v: v * 5, lambda v: v - 1, (x,))

    program = exported(path, function, (torch.ones(2),))
    for x in map(torch.tensor, ([1.0, 1], [-1.0, 2], [1.0, -2], [-1.0, -1])):
        first, second = (x * 3 if x.sum() > 0 else x * 2), (x * 5 if x[0] > 0 else x - 1)
        assert_close(program(x), [first, second])


def test_layers_in_branches_beside_a_delegate(path):
    layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
    module = Calls(lambda x: layers[2](torch.cond(x.sum() > 0, layers[0], layers[1], (x,))))
    module.layers = layers
    x = torch.ones(1, 2)
    program = exported(path, module, (x,), partitioners=None)
    assert_close([*program(x), *program(-x)], [layers[2](layers[0](x)), layers[2](layers[1](-x))])


def test_a_program_that_differs_does_not_replace_the_old_file(path):
    def function(x):
        return x * 1.01 if torch.compiler.is_exporting() else x * 1

    path.write_bytes(b"old")
    with pytest.raises(ValueError, match="does not match the module: output 0 is off"):
        exported(path, function, (torch.ones(2),))
    assert path.read_bytes() == b"old"
    assert_close(
        exported(path, function, (torch.ones(2),), check=False)(torch.ones(2))[0][0],
        torch.tensor(1.01),
    )


def test_ties_and_chance_are_no_difference(path):
    program = exported(path, lambda x: (x.topk(20)[1], x + torch.rand(99)), (torch.zeros(99),))
    assert program(torch.arange(99.0))[0][0] == 98


class Failing(nn.Module):
    def forward(self, x, how):
        if how == "histc":
            return x.histc(4)
        if how == "avg_pool3d":
            return nn.functional.avg_pool3d(x.view(1, 1, 1, 1, 3), 1)
        return x * 2 if x.sum() > 0 else x


@pytest.mark.parametrize(
    ("cause", "line"),
    [("histc", "x.histc"), ("avg_pool3d", "nn.functional"), ("data-dependent", "x * 2")],
)
def test_a_failure_is_short_and_names_the_line(path, cause, line, capfd):
    with pytest.raises(ValueError, match=cause) as caught:
        exported(path, Failing(), (torch.ones(3), cause))
    assert re.search(rf"test_export.py:\d+: return {re.escape(line)}", str(caught.value))
    is_missing_op = f'op.stands_for("aten::{cause}")' in str(caught.value)
    assert is_missing_op == ("docs/missing-op.md" in str(caught.value)) == (line != "x * 2")
    assert len((str(caught.value) + "".join(capfd.readouterr())).splitlines()) < 10


def test_a_size_that_is_not_dynamic_after_all_names_the_line(path):
    with pytest.raises(ValueError, match=r"(?s)specialized.*test_export.py:\d+: .*x.view"):
        exported(path, lambda x: x.view(6), (torch.ones(6),), ({0: Dim("n", max=9)},))


def test_a_failure_in_a_layer_of_torch_names_the_layer(path):
    with pytest.raises(ValueError, match=r"avg_pool3d.*\n  in the layer 1 .*AvgPool3d"):
        exported(path, nn.Sequential(nn.ReLU(), nn.AvgPool3d(2)), (torch.ones(1, 1, 2, 2, 2),))


def test_any_method_of_a_program_from_another_pipeline(path):
    from executorch import exir

    x = torch.randn(1, 3, 2, 4).contiguous(memory_format=torch.channels_last)
    methods = {"double": lambda x: x + x, "negate": torch.neg}
    programs = {name: torch.export.export(Calls(it), (x,)) for name, it in methods.items()}
    edge = exir.to_edge(programs, {"sizes": [1, 2.5, True, "text"]})
    path.write_bytes(edge.to_executorch().buffer)
    program = opkiln.load_program(path)
    assert_close(runner_outputs(path, [x], "--method", "negate"), [-x])
    path.write_bytes(b"")
    assert set(program.method_names) == {"double", "negate", "sizes"}
    assert_close(program(x, method="double"), [x * 2])
    assert program(method="sizes") == [1, 2.5, True, "text"]
    with pytest.raises(ValueError, match=r"no method named forward, only .*negate"):
        program(x)
