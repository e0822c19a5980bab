"""Writes a library's op reference, in Markdown, from its declarations."""

import re

from opkiln._ops import registry
from opkiln._ops.declaration import Argument, Declaration

_INTRODUCTION = """\
Each op is `torch.ops.{library}.NAME` in PyTorch and `{library}::NAME.out` in a .pte.
In a shape, a name takes the size found there, `...` stands for the same leading sizes wherever it
appears, `/` rounds down, and `at_most` marks a size that depends on the data.

`opkiln info --reference {library}` writes this page from the ops' declarations."""


def write_reference(library: str) -> str:
    """Leaves out ops whose names start with an underscore, which are private."""
    ops = [op for op in registry.declarations() if op.library == library]
    public = [op for op in ops if not op.name.startswith("_")]
    index = [f"| [`{op.name}`](#{op.name.lower()}) | {_text(op.doc)} |" for op in public]
    parts = [
        f"# The ops of {library}",
        _INTRODUCTION.format(library=library),
        "\n".join(["| Op | What it does |", "|---|---|", *index]),
        *map(_section, public),
    ]
    return "\n\n".join(parts)


def _text(doc: str) -> str:
    """A description is plain text, whatever Markdown would make of it."""
    return re.sub(r"[\\`*<\[|]|(?<![A-Za-z0-9])_", r"\\\g<0>", " ".join(doc.split()))


def _type(arg: Argument) -> str:
    dtypes = f"dtype of `{arg.dtype_source}`" if arg.dtype_source else ", ".join(arg.dtypes)
    if arg.is_tensor:
        kind = f"{'a list of ' if arg.is_tensor_list else ''}`{arg.shape}`, {dtypes}"
    elif arg.choices:
        kind = ", ".join(f"`{choice!r}`" for choice in arg.choices)
    else:
        kind = dtypes or ", ".join(filter(None, [arg.kind, arg.range]))
    notes = {"or None": arg.optional, "written in place": arg.role == "mutated"}
    return "; ".join([kind, *(note for note, applies in notes.items() if applies)])


def _section(op: Declaration) -> str:
    outputs = [] if op.returns_nothing else op.outputs
    inputs = [arg.name + (f"={arg.default}" if arg.default else "") for arg in op.inputs]
    returned = f" -> {', '.join(arg.name for arg in outputs)}" if outputs else ""
    rows = [f"| `{arg.name}` | {_type(arg)} | {_text(arg.doc)} |" for arg in op.inputs]
    rows += [f"| returns `{arg.name}` | {_type(arg)} | {_text(arg.doc)} |" for arg in outputs]
    gradients = [f"`{name}`" for name in registry.differentiable_inputs(op)]
    parts = [
        f"## {op.name}",
        f"```python\n{op.name}({', '.join(inputs)}){returned}\n```",
        _text(op.doc),
        "\n".join(["| Argument | Type | Meaning |", "|---|---|---|", *rows]),
        f"Gradients flow to {' and '.join(gradients)}." if gradients else "It has no gradient.",
    ]
    return "\n\n".join(parts)
