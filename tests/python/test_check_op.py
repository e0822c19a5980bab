"""opkiln.testing.check_op and `opkiln check --device`: right ops pass, and planted faults don't."""

import importlib.util
import os
import re
from pathlib import Path

import pytest
import torch

import opkiln
from opkiln._cli import main
from opkiln._kit.reference import write_reference
from opkiln._ops import native, registry
from opkiln._testing.built_in_cases import CASES
from opkiln._testing.call import Call, Kernel
from opkiln._testing.compare import Tolerance
from opkiln._testing.device import judge
from opkiln._testing.samples import ODD_SIZES, ROUND_SIZES, draw
from opkiln.testing import check_op
from support import BUILD

TRACING = ["opcheck", "compile", "executorch"]
BUILT_IN = [op for op in registry.declarations() if op.library == "opkiln"]
needs_simd = pytest.mark.skipif(native.active_isa() == "reference", reason="there is no SIMD")


@pytest.fixture(scope="module")
def faulty():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPKILN_CACHE", str(BUILD / "op-cache"))
        return opkiln.load((Path(__file__).parent / "faulty_ops").glob("*.cpp"), name="faulty")


def passed(report):
    return {name for name, outcome in report.items() if outcome.startswith("passed")}


def test_an_op_with_every_kind_of_argument(sample):
    def affine(x, factor, bias, shift, sign, doubled):
        assert (shift, sign, doubled) == (None, "minus", False)
        return x * -factor + bias

    x, state = torch.randn(4, 3), torch.get_rng_state()
    arguments = {"bias": torch.ones(3), "sign": "minus"}
    report = check_op(sample.affine, (x, 2.0), arguments, reference=affine)
    absent = {"kernels"} if importlib.util.find_spec("executorch") else {"kernels", "executorch"}
    assert report.keys() - passed(report) == absent
    assert report["gradients"] == "passed: x, bias, against the reference's"
    assert torch.equal(torch.get_rng_state(), state)


def test_ops_that_count_their_rows_or_write_to_an_argument(sample):
    report = check_op(sample.positives, torch.tensor([1.0, -2.0, 3.0, 0.5]))
    assert "finite differences" in report["gradients"]

    def store(cache, rows, start):
        cache[start : start + len(rows)] = rows

    cache = torch.zeros(8, 3)
    report = check_op(sample.store.default, (cache, torch.randn(2, 3), 5), reference=store)
    assert {"reference", "strides", "empty", "opcheck", "compile"} <= passed(report)
    assert not cache.any()


def test_an_op_on_lists_of_tensors(sample):
    def join(parts, biases):
        sizes = torch.tensor([0, *(part.numel() for part in parts[:-1])])
        return torch.cat(parts) + sum(biases).detach(), sizes.cumsum(0)

    parts, biases = [torch.randn(2, 5), torch.randn(3, 5)], [torch.randn(5)]
    report = check_op(sample.join, (parts, biases), reference=join)
    assert report["gradients"] == "passed: parts[0], parts[1], against the reference's"
    assert {"strides", "empty", "vmap", "func_grad", "autocast", "compile"} <= passed(report)
    assert judge(registry.find("sample::join"), "cpu").note.startswith("ok")


def example_of(op):
    case = CASES.get(op.name, [{}])[0]
    call = draw(op, case, torch.float32, ODD_SIZES if op.name in CASES else ROUND_SIZES)
    return list(call.values.values()), case.get("rtol")


@pytest.mark.parametrize("op", BUILT_IN, ids=lambda op: op.name)
def test_every_built_in_op_passes(op):
    arguments, rtol = example_of(op)
    # Tracing is slow, and is the same code for every op. test_programs.py exports them.
    skip = [] if os.environ.get("OPKILN_LARGE_TESTS") else TRACING
    report = check_op(op.packet, arguments, rtol=rtol, skip=skip)
    assert ("func_grad" in passed(report)) == bool(op.backward_ops)
    assert "vmap" in passed(report)
    assert {name for name in report if "processor" in report[name]} == set(op.absent_cpu_kernels)


def test_built_in_ops_on_each_instruction_set(isa):
    for op in BUILT_IN:
        if isa in op.cpu_kernels:
            arguments, rtol = example_of(op)
            call = Call.of(op, arguments, {})
            Tolerance(rtol).check(call.run(Kernel("cpu", isa)), call.run())


@pytest.mark.parametrize(
    ("name", "failures"),
    [
        ("wrong_factor", {"reference": r"of 111 elements of y are wrong; the first, at \[0, 0\]"}),
        ("confuses_halves", {"dtypes": "reference in bfloat16"}),
        ("ignores_strides", {"strides": "scattered inputs"}),
        ("depends_on_threads", {"repeatable": "y has other bits"}),
        ("sums_nothing_to_one", {"empty": r"x=float32\[0, 37\].* is 1.0, expected 0.0"}),
        ("mixes_samples", {"vmap": "mapped over x: .* elements of y are wrong"}),
        ("wrong_gradient", {"gradients": "elements of grad_x are wrong"}),
        pytest.param("drops_the_tail", {"kernels": r"at \[2, \d+\], is 0.0"}, marks=needs_simd),
    ],
)
def test_a_fault_fails_its_own_check(faulty, name, failures):
    reference = torch.sum if name.startswith("sums") else lambda x: 2 * x
    with pytest.raises(AssertionError) as caught:
        check_op(getattr(faulty, name), torch.randn(3, 37), reference=reference, skip=TRACING)
    found = dict(re.findall(r"^- (\w+): (.*)", str(caught.value), re.MULTILINE))
    assert found.keys() == failures.keys()
    assert all(re.search(failures[check], found[check]) for check in found), found


def test_faults_that_need_no_reference(faulty):
    x = torch.randn(3, 37)
    with pytest.raises(AssertionError, match="finite differences give"):
        check_op(faulty.wrong_gradient, x, skip=TRACING)
    with pytest.raises(AssertionError, match="wrote to x, which is not declared mutated"):
        check_op(faulty.clears_its_input, x)
    assert x[0, 0] != 0


def test_tolerances(faulty):
    x = torch.linspace(1, 2, 37)
    options = {"reference": lambda x: 2 * x, "skip": TRACING}
    assert "reference" in passed(check_op(faulty.wrong_factor, x, rtol=0.01, **options))
    x[0] = 1e30  # An outlier must not excuse the rest.
    with pytest.raises(AssertionError, match="37 of 37"):
        check_op(faulty.wrong_factor, x, **options)


def test_wrong_use_is_named(sample):
    x = torch.ones(3)
    for op, arguments, options, message in [
        (torch.relu, (x,), {}, "op must be one of torch.ops"),
        (torch.ops.aten.relu, (x,), {}, "declared with OPKILN_OP"),
        (sample.affine, (x,), {}, "needs a value for factor"),
        (sample.affine, (1.0, 2.0), {}, "x must be a tensor"),
        (sample.affine, (x, 2.0), {"kwargs": {"x": x}}, "got it twice"),
        (sample.affine, (x, 2.0), {"skip": ["compiler"]}, "skip must be"),
        (sample.affine, (x, 2.0), {"rtol": -1}, "rtol must be"),
        (sample.affine, (x.long(), 2.0), {}, "x must be float32"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            check_op(op, arguments, **options)


def only(monkeypatch, library):
    ops = [op for op in registry.declarations() if op.library == library]
    monkeypatch.setattr(registry, "declarations", lambda: ops)


def test_the_device_report_runs_every_built_in_op(device, monkeypatch, capsys):
    only(monkeypatch, "opkiln")
    status = main(["check", "--device", device])
    report = capsys.readouterr().out
    assert status == 0, report
    assert torch.__version__ in report
    count = sum(device in op.devices for op in registry.declarations())
    assert f"{count} ops passed on {device}, 0 failed" in report, report


@needs_simd
def test_the_device_report_shows_what_failed(faulty, sample, monkeypatch, capsys):
    assert judge(registry.find("sample::fill"), "cpu").calls > 0
    only(monkeypatch, "faulty")
    assert main(["check", "--device", "cpu"]) == 1
    failure = (
        r"drops_the_tail +FAILED 2 of 2 calls\n    x=float32\[3, 23\]: \w+: \d+ of 69 elements"
    )
    assert re.search(failure, capsys.readouterr().out)


@pytest.mark.skipif(torch.mps.is_available(), reason="it is present")
def test_an_absent_device_is_an_error(capsys):
    assert main(["check", "--device", "mps"]) == 1
    assert "finds no such device" in capsys.readouterr().err


def test_a_reference_page_keeps_descriptions_as_text(faulty, sample):
    assert r"so it \*claims\* \| \<b>." in write_reference("faulty")
    page = write_reference("sample")
    assert "affine(x, factor, bias=None, shift=None, sign='plus', doubled=False) -> y" in page
    assert "| `shift` | int, from -9 to 9; or None | Added to each value. |" in page
    assert "store(cache, rows, start)\n" in page
    assert "Gradients flow to `x` and `bias`." in page
