"""The package's rules on imports and private names, and CI's on skipped tests."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest

from support import ROOT, run_python

PACKAGE = ROOT / "python" / "opkiln"
INTERNALS = PACKAGE / "_ops" / "torch_internals.py"
# Lowest first. A part may import only those on earlier lines.
LAYERS = [
    {"_version", "_base"},
    {"_ops", "_quality"},
    {"_graph", "_kit", "_quant", "vision"},
    {"_checkpoints", "_executorch", "_models", "_modules", "_quantize"},
    {"_testing", "_text", "families", "passes"},
    {"_quantizing"},
    {"_integrations", "testing"},
    {"_public"},
    {"opkiln"},
    {"_bench", "_serve"},
    {"_cli"},
    {"__main__"},
]
# Of torch's tensors and ops, whose owner a search of the text can't tell.
PRIVATE_ATTRIBUTES = {"_base", "_schema", "_version"}


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


MODULES = {module_name(path): path for path in sorted(PACKAGE.rglob("*.py"))}


def imports_in(path):
    """The full name of each thing imported, by the name that it gets. Those in functions count."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((it.asname or it.name, it.name) for it in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ((it.asname or it.name, f"{node.module}.{it.name}") for it in node.names)


def modules_used_by(module):
    for _, name in imports_in(MODULES[module]):
        while name and name not in MODULES:
            name = name.rpartition(".")[0]
        if name and name != module:
            yield name


def names_in(path):
    """Each imported name, and each chain of attributes on one, in full."""
    imported = dict(imports_in(path))
    yield from imported.values()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", text := ast.unparse(node)):
            first, _, rest = text.partition(".")
            yield f"{imported.get(first, first)}.{rest}"


def private_names(path, package):
    pattern = rf"{package}(\.\w+)*\._(?!_)"
    return {name for name in names_in(path) if re.match(pattern, name)}


def test_there_is_no_import_circle():
    uses = {module: set(modules_used_by(module)) for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(uses).static_order())) == len(MODULES)


def test_no_import_points_upward():
    def part(module):
        return module.split(".")[:2][-1]

    height = {name: index for index, layer in enumerate(LAYERS) for name in layer}
    assert {part(module) for module in MODULES} == height.keys()
    upward = [
        f"{module} imports {used}"
        for module in MODULES
        for used in modules_used_by(module)
        if part(used) != part(module) and height[part(used)] >= height[part(module)]
    ]
    assert upward == []


@pytest.mark.parametrize("path", sorted((ROOT / "examples").rglob("*.py")), ids=lambda it: it.name)
def test_examples_use_only_public_names(path):
    assert private_names(path, "opkiln") == set()


def test_torchs_private_names_are_in_one_file():
    found = {}
    for path in set(MODULES.values()) - {INTERNALS}:
        names = {it for it in private_names(path, "torch") if not it.startswith("torch.ops.opkiln")}
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and node.attr in PRIVATE_ATTRIBUTES:
                names.add(ast.unparse(node))
        if names := {name for name in names if not name.startswith("self.")}:
            found[module_name(path)] = names
    assert found == {}
    assert "torch._C" in private_names(INTERNALS, "torch")


def test_opkiln_imports_and_runs_on_a_torch_without_its_private_names():
    text = INTERNALS.read_text()
    names = set(re.findall(r'"(torch(?:\.[\w.]+)?):(\w+)"', text))
    names |= {("torch._C", it) for it in re.findall(r'"(_after_\w+|_Exclude\w+)"', text)}
    assert len(names) > 15
    run_python(
        """
        import importlib, sys, pytest, torch, transformers.modeling_utils

        # They are hidden only from opkiln's import, since this torch needs them itself.
        with pytest.MonkeyPatch.context() as patch:
            for module, name in (it.split(":") for it in sys.argv[1:]):
                if not module.endswith("config"):
                    patch.delattr(importlib.import_module(module), name)
            import opkiln

        layer = opkiln.QuantizedLinear(opkiln.quantize_weight(torch.randn(8, 32)), None, "float")
        x, w = torch.randn(3, 32, requires_grad=True), layer.packed.dequantize()
        torch.testing.assert_close(layer(x.detach()), x @ w.T)
        torch.vmap(layer)(x).sum().backward()
        torch.testing.assert_close(x.grad, w.sum(0).expand(3, 32))
        with pytest.raises(RuntimeError, match="tree_map_only, which torch .* doesn't have"):
            layer.weight + 1
        """,
        *map(":".join, names),
    )


@pytest.mark.parametrize(
    ("report", "reason", "status"),
    [
        ("python", "takes 26 GB; set OPKILN_LARGE_TESTS=1", 0),
        ("python", "could not import 'aqlm'", 1),
        ("python", "this processor lacks something_unlisted", 1),
        ("neoverse-n1", "this processor lacks i8mm", 0),
        ("neoverse-n1", "this processor lacks neon", 1),
    ],
)
def test_ci_fails_on_a_skip_that_it_does_not_expect(tmp_path, report, reason, status):
    path = tmp_path / f"{report}.xml"
    path.write_text(f'<suite><testcase name="t"><skipped message="{reason}"/></testcase></suite>')
    command = [sys.executable, "tools/check_skips.py", ".ci/expected_skips.toml", path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, reason in result.stderr) == (status, bool(status))
