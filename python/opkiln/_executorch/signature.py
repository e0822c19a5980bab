"""What opkiln records in a program about its inputs, as constant methods.

ExecuTorch keeps only each input's largest shape. src/runtimes/executorch/program/signature.cpp
holds a call to the rest.
"""

import re
from typing import Any

import torch
from torch.export import ExportedProgram

from opkiln._ops import torch_internals

# Comma-separated, one for each input.
NAMES_METHOD = "opkiln_input_names"
# For each input, a letter for each dimension: 'f' if its size is fixed, 'd' if it is dynamic.
DIMENSIONS_METHOD = "opkiln_input_dimensions"
# A line for each condition on the sizes: its text, a tab, and the same in postfix form, where
# "1:0" is the size of input 1's dimension 0.
CONSTRAINTS_METHOD = "opkiln_input_constraints"

# The postfix form of each of sympy's and torch's functions, by class name.
_POSTFIX = {
    name: form
    for form, names in {
        "{} {} +": "Add",
        "{} {} *": "Mul",
        "{} {} /": "IntTrueDiv FloatTrueDiv",
        "{} {} //": "FloorDiv CleanDiv",
        "{} {} %": "Mod PythonMod",
        "{} {} **": "Pow PowByNatural FloatPow",
        "{} {} min": "Min And",
        "{} {} max": "Max Or",
        "{} {} ==": "Equality",
        "{} {} == 0 ==": "Unequality",
        "{0} {1} <": "StrictLessThan",
        "{1} {0} <": "StrictGreaterThan",
        "{1} {0} < 0 ==": "LessThan",
        "{0} {1} < 0 ==": "GreaterThan",
        "{} 0 ==": "Not",
        "{}": "ToFloat Identity",
        "{} 1 //": "floor FloorToInt TruncToInt",
        "{} -1 // -1 *": "ceiling CeilToInt",
    }.items()
    for name in names.split()
}


def _is_dynamic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


class Signature:
    """The user inputs of a program, fresh from ``torch.export``, and what their sizes must obey.

    Raises ValueError for a size with no bound, which ExecuTorch would cap at the example's.
    """

    def __init__(self, program: ExportedProgram, dynamic_shapes: Any) -> None:
        nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        specs = program.graph_signature.input_specs
        self._names = [spec.arg.name for spec in specs if spec.kind.name == "USER_INPUT"]
        self._shapes = [getattr(nodes[it].meta.get("val"), "shape", ()) for it in self._names]
        self._given = [
            it for it in torch_internals.tree_leaves(dynamic_shapes) if hasattr(it, "min")
        ]
        self._ranges = program.range_constraints
        # For each symbol: its text, its postfix form and its least value.
        self._texts: dict[str, str] = {}
        self._forms: dict[Any, str] = {}
        self._least: dict[Any, int] = {}
        self._constraints: list[str] = []
        sizes = [
            (f"{name}.shape[{dim}]", f"{index}:{dim}", size.node)
            for index, (name, shape) in enumerate(zip(self._names, self._shapes, strict=True))
            for dim, size in enumerate(shape)
            if _is_dynamic(size)
        ]
        self._check_bounded()
        # A size that is a bare symbol defines it more plainly than one such as 2 * s + 1.
        sizes.sort(key=lambda it: not it[2].expr.is_symbol)
        derived = [it for it in sizes if not self._define(*it)]
        for text, form, node in derived:
            self._require(
                f"{text} == {self._text(node.expr)}", f"{form} {self._form(node.expr)} =="
            )
        if sizes:
            self._require_guards(sizes[0][2].shape_env)
        self._smallest = [
            [int(it.node.expr.subs(self._least) if _is_dynamic(it) else it) for it in shape]
            for shape in self._shapes
        ]

    def methods(self) -> dict[str, str]:
        letters = (
            "".join("d" if _is_dynamic(it) else "f" for it in shape) for shape in self._shapes
        )
        methods = {NAMES_METHOD: ",".join(self._names), DIMENSIONS_METHOD: ",".join(letters)}
        if self._constraints:
            methods[CONSTRAINTS_METHOD] = "\n".join(dict.fromkeys(self._constraints))
        return methods

    def smallest_shapes(self) -> list[list[int]]:
        """For each input, its shape when every dynamic size is at its minimum, or at 1."""
        return self._smallest

    def _check_bounded(self) -> None:
        for name, shape in zip(self._names, self._shapes, strict=True):
            for dim, size in enumerate(shape):
                if _is_dynamic(size) and not _bounds(size.node, size.node.expr).upper.is_Integer:
                    raise ValueError(
                        f"dynamic_shapes: dimension {dim} of {name} needs a maximum, as in "
                        "torch.export.Dim('batch', max=64), because ExecuTorch plans memory ahead"
                    )

    def _define(self, text: str, form: str, node: Any) -> bool:
        """Takes a symbol's value from this size, if it is ``step * new_symbol + start``."""
        start, rest = node.expr.as_coeff_Add()
        step, symbol = rest.as_coeff_Mul()
        if not symbol.is_symbol or symbol in self._forms:
            return False
        if step != 1:
            self._require(
                f"{text} % {step} == {start % step}", f"{form} {step} % {start % step} =="
            )
        if (least := self._minimum(node)) > 0:
            self._require(f"{text} >= {least}", f"{form} {least} < 0 ==")
        shifted = f"({text} - {start})" if start else text
        self._texts[symbol.name] = shifted if step == 1 else f"({shifted} // {step})"
        self._forms[symbol] = f"{form} {-start} + {step} //"
        self._least[symbol] = max(-((start - least) // step), 1)
        return True

    def _minimum(self, node: Any) -> int:
        least = int((self._ranges.get(node.expr) or _bounds(node, node.expr)).lower)
        given = {it.min for it in self._given}
        # For Dim.AUTO, export assumes that a size is not 0 or 1, and reports a minimum of 2.
        return int(1 in given) if least == 2 and 2 not in given else least

    def _require_guards(self, shape_env: Any) -> None:
        """Export proves the model's assumptions for a named Dim, but only notes Dim.AUTO's."""
        found = [it for group in shape_env.deferred_runtime_asserts.values() for it in group]
        if not all(hasattr(it, "__name__") for it in self._given):
            found += shape_env.guards
        for condition in (shape_env.replace(it.expr) for it in found):
            if condition.free_symbols and condition.free_symbols <= self._forms.keys():
                self._require(self._text(condition), self._form(condition))

    def _require(self, text: str, form: str) -> None:
        self._constraints.append(f"{text}\t{form}")

    def _text(self, expression: Any) -> str:
        text = str(expression)
        if expression.is_Relational:
            text = f"{expression.lhs} {expression.rel_op} {expression.rhs}"
        return re.sub(r"\w+", lambda word: self._texts.get(word[0], word[0]), text)

    def _form(self, expression: Any) -> str:
        if expression.is_Number:
            return repr(float(expression))
        if expression in self._forms:
            return self._forms[expression]
        template = _POSTFIX.get(type(expression).__name__)
        if template is None:
            raise ValueError(
                f"dynamic_shapes: the model makes an assumption on {self._text(expression)}, which "
                "a .pte can't check; make that size fixed"
            )
        form, *others = map(self._form, expression.args)
        for other in others or [""]:
            form = template.format(form, other)
        return form


def _bounds(node: Any, expression: Any) -> Any:
    return node.shape_env.bound_sympy(expression)
