"""opkiln.load and `opkiln new`. tests/installed builds and installs what the latter writes."""

import json
import os
import re
import shutil
import sys
import tomllib

import pytest
import torch

import opkiln
from opkiln._cli import main
from opkiln._kit import cmake
from opkiln._ops import native
from support import ROOT, needs_executorch

SOURCE = """
#include "opkiln/op.h"
#include "amount.h"
using namespace opkiln;
struct Args { TensorView x, y; };
static Status add(const Args& args, Context&) {
  *args.y.as<float>() = *args.x.as<float>() + kAmount;
  return Status::success();
}
OPKILN_OP(add, Args) {
  op.doc("Adds.");
  op.input(&Args::x, "x", "[]", DType::kFloat32, "A value.");
  op.output(&Args::y, "y", SHAPE, DType::kFloat32, "The sum.");
  op.kernel(Device::kCpu, add);
}
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def test_load_builds_once_and_sees_an_edited_header(tmp_path, monkeypatch):
    folder = tmp_path / "my öps, (copy)"
    folder.mkdir()
    (folder / "add.cpp").write_text(SOURCE.replace("SHAPE", '"[]"'))
    (folder / "amount.h").write_text("constexpr float kAmount = 1;")
    first = opkiln.load(folder / "add.cpp")
    (folder / "amount.h").write_text("constexpr float kAmount = 2;")
    second = opkiln.load([str(folder / "add.cpp")])
    assert [ops.add(torch.tensor(1.0)).item() for ops in (first, second)] == [2, 3]

    monkeypatch.setattr(cmake, "_tool", lambda *_: pytest.fail("it was built again"))
    assert opkiln.load(folder / "add.cpp") is second

    # Another copy of a library is another op of the same name.
    twin = shutil.copy(next((tmp_path / "cache").glob(f"lib{second.name}_*")), tmp_path)
    with pytest.raises(ImportError, match=f"another op named {second.name}::add"):
        opkiln.load_library(twin)
    assert second.add(torch.tensor(1.0)) == 3


def test_load_sees_every_file_that_the_compiler_reads(tmp_path, monkeypatch):
    first, second = tmp_path / "first #1", tmp_path / "second"
    first.mkdir()
    second.mkdir()
    monkeypatch.setenv("CPATH", f"{first}{os.pathsep}{second}")
    source = SOURCE.replace("SHAPE", '"[]"').replace('#include "amount.h"', "#include HEADER")
    source = f"#define HEADER <amount.h>\n{source}"
    # A header is edited with no new size or time, and then hidden by an earlier one.
    for folder, amount in [(second, 1), (second, 2), (first, 3)]:
        (folder / "amount.h").write_text(f"constexpr float kAmount = {amount};")
        os.utime(folder / "amount.h", (1, 1))
        assert opkiln.load(source).add(torch.tensor(0.0)) == amount
    for folder in (first, second):
        (folder / "amount.h").unlink()
    with pytest.raises(RuntimeError, match=r"amount\.h"):
        opkiln.load(source)


def test_a_shaders_headers_are_dependencies(tmp_path):
    (tmp_path / "gain.h").write_text("")
    texts = {"a.cpp": "", "a.metal": f'#include "{tmp_path / "gain.h"}"'}
    package = native.packaged_library("opkiln_ops").parent / "cmake" / "opkiln"
    (tmp_path / "project").mkdir()
    project = cmake.Project(tmp_path / "project", [], texts, package, cuda=False)
    assert tmp_path / "gain.h" in project.dependencies(project.compile_commands("shaded"))


def sources_in(page):
    """Each block of C++ whose first line names a file."""
    text = (ROOT / "docs" / page).read_text()
    return dict(re.findall(r"^```cpp\n// (\S+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL))


@needs_executorch
def test_the_docs_ops_on_a_packed_weight_and_on_vectors():
    """opkiln.load sees only the installed headers."""
    ops = opkiln.load(sources_in("kit.md") | sources_in("simd.md"))
    weight, x = opkiln.quantize_weight(torch.randn(40, 99), 3, symmetric=False), torch.randn(5, 99)
    assert torch.equal(ops.project(x, *weight.op_arguments()), opkiln.linear(x, weight))
    report = opkiln.testing.check_op(
        ops.project,
        (x, *weight.op_arguments()),
        reference=lambda x, *_: x @ weight.dequantize().T,
        skip=["empty", "opcheck", "compile"],
    )
    assert report["executorch"].startswith("passed")
    skip = ["opcheck", "compile", "executorch"]
    report = opkiln.testing.check_op(ops.sigmoid, x, reference=torch.sigmoid, skip=skip)
    assert report["kernels"].startswith("passed") == (native.active_isa() != "reference")


def test_load_shows_the_compilers_error_or_the_declarations():
    sources = {"add.cpp": SOURCE.replace("SHAPE", '"[M]"'), "amount.h": ""}
    with pytest.raises(RuntimeError, match=r"add.cpp:7:\d+: error: .*kAmount") as caught:
        opkiln.load(sources)
    assert "-isystem" not in str(caught.value)
    with pytest.raises(ImportError, match="add is wrong: the shape of y uses M"):
        opkiln.load(sources | {"amount.h": "constexpr float kAmount = 1;"})


def test_load_refuses_bad_arguments(tmp_path):
    (tmp_path / "notes.txt").touch()
    for sources, name, message in [
        ("absent.cpp", None, "there is no file"),
        ("notes.txt", None, "must end in one of"),
        ([], None, "sources is empty"),
        ({"../a.cpp": ""}, None, "plain file names"),
        (SOURCE, "my-ops", "name must be letters"),
        (SOURCE, "aten", "taken"),
    ]:
        with pytest.raises((OSError, ValueError), match=message):
            opkiln.load(sources, name)
    with pytest.raises(ImportError, match="no installed package absent"):
        opkiln.load_library("absent")


@needs_executorch
def test_the_notebook(capsys):
    names = {}
    for cell in json.loads((ROOT / "docs" / "first-op.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert "box_iou: b must have shape [M, 4], got [3, 5]" in capsys.readouterr().out
    assert names["overlaps"].tolist() == pytest.approx([0.5, 0.5, 0], abs=1e-6)


def test_new_writes_one_short_op_that_names_no_runtime(tmp_path):
    assert main(["new", "My_ops2"]) == 0
    files = {path.name: path.read_text() for path in tmp_path.rglob("*") if path.is_file()}
    assert not any("@" in text for text in files.values())
    assert tomllib.loads(files["pyproject.toml"])["project"]["name"] == "My_ops2"
    assert len(files["scale.cpp"].splitlines()) <= 60
    assert "torch" not in re.sub("//.*", "", files["scale.cpp"]).lower()


@pytest.mark.parametrize(
    "name",
    ["my-ops", "../up", "1st", "a__b", "é", "", "json", "numpy", "PyYAML", "class", "x" * 49],
)
def test_new_refuses_a_name_that_would_break_something(name, tmp_path, capsys):
    assert main(["new", name]) == 1
    assert "name" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_new_leaves_an_existing_folder_alone(tmp_path, capsys):
    (tmp_path / "mine").mkdir()
    assert main(["new", "mine"]) == 1
    assert "already exists" in capsys.readouterr().err
    assert not any((tmp_path / "mine").iterdir())


@pytest.mark.parametrize(
    ("torch_version", "executorch_version", "message"),
    [
        ("2.9.1", None, "opkiln needs torch 2.10 or later, found 2.9.1"),
        (None, "1.4.1", "built for ExecuTorch .*, but 1.4.1 is installed; run `pip install"),
        ("2.11.0", native.EXECUTORCH_VERSION, r"ExecuTorch \S+ needs torch \S+, but 2.11.0 is"),
    ],
)
def test_a_wrong_version_gives_a_sentence(torch_version, executorch_version, message, monkeypatch):
    pytest.importorskip("executorch")
    monkeypatch.setattr(torch, "__version__", torch_version or torch.__version__)
    monkeypatch.setattr("importlib.metadata.version", lambda _: executorch_version)
    adapter = native.executorch_adapter if executorch_version else native.torch_adapter
    with pytest.raises(ImportError, match=message):
        adapter.__wrapped__()


def test_a_command_ends_quietly_when_its_reader_has_left(monkeypatch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main(["info"]) == 141
    assert not capsys.readouterr().err


def test_versions_agree_wherever_they_are_stated():
    project = (ROOT / "pyproject.toml").read_text()
    assert set(re.findall(r'"executorch==([\d.]+)"', project)) == {native.EXECUTORCH_VERSION}
    assert set(re.findall(r'"torch>=([\d.]+)"', project)) == {native.OLDEST_TORCH}
    assert f"project(opkiln VERSION {opkiln.__version__} " in (ROOT / "CMakeLists.txt").read_text()


def test_built_in_ops_use_only_public_headers_and_their_own():
    folders = [ROOT / "src" / name for name in ("ops", "quant", "kernels")]
    sources = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    included = {it for path in sources for it in re.findall(r'#include "(\w+)/', path.read_text())}
    assert included == {"opkiln", "ops", "quant", "kernels"}
