"""Turns the pages that a failed export prints into its cause and the model's line."""

import contextlib
import io
import logging
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from opkiln._executorch.quiet import logs_disabled
from opkiln._ops.torch_internals import name_of

_MAX_LINES = 6
_MAX_WIDTH = 400
# From the first of these on, a message is advice on debugging the exporter, or a dump.
_NOISE = re.compile(
    r"^\s*(For more information|For extended logs|For C\+\+ stack|If you suspect|Original traceback"
    r"|While executing|The error above occurred|Set TORCH|from user code|User code|graph\(\)"
    r"|class \S+\(torch|def forward|Traceback|Stack ?trace|File \"|Hint:|Developer debug"
    r"|stack trace|Here is the node|The following ops|Caused by: \()",
    re.MULTILINE,
)
# ExecuTorch's two ways to say, while it lowers a program, that it doesn't know an op.
_UNKNOWN_OP = re.compile(
    r"Operator torch\S*?\.(\w+)\.(\w+)\.\w+ is not in Core ATen"
    r"|Missing out variants: \{'(\w+)::(\w+)"
)
_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n *(.*)')
_NOT_THE_MODEL = re.compile(r"^<|[/\\](torch|executorch|sympy|torchao|opkiln(?=[/\\]_))[/\\]")


@contextlib.contextmanager
def explaining(
    stage: str, program: ExportedProgram | None = None, trace: Callable[[], object] | None = None
) -> Iterator[None]:
    """Raises a short ValueError for a failure.

    ``program`` says where each op came from. If the stage makes that, ``trace`` repeats the stage.
    """
    printed = io.StringIO()
    try:
        with logs_disabled(logging.ERROR), contextlib.redirect_stderr(printed):
            yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        chain: list[BaseException] = [error]
        while (inner := chain[-1].__cause__) is not None and inner not in chain:
            chain.append(inner)
        cause = _shorten(chain[-1])
        if program and (unknown := _UNKNOWN_OP.search(cause)):
            raise ValueError(
                missing_op(program, "::".join(filter(None, unknown.groups())))
            ) from None
        places = (_model_line("".join(traceback.format_exception(it))) for it in chain[::-1])
        place = (program and line_of_op(program, cause)) or next(filter(None, places), "")
        if not place and trace is not None:
            place = _lines_that_narrow_a_size(trace)
        # The whole error stays in __context__.
        raise ValueError(f"{stage}: {cause}{place}") from None
    sys.stderr.write(printed.getvalue())


def missing_op(program: ExportedProgram, name: str, lowered: ExportedProgram | None = None) -> str:
    """Says that ExecuTorch lacks ``library::op``, where the model calls it, and what to do."""
    overloads = (it.target.name() for it in _calls(program) if name_of(it.target) == name)
    name = next(overloads, name)
    return (
        f"ExecuTorch has no kernel for {name}{line_of_op(lowered or program, name)}\n"
        f'  To supply it, declare an op with op.stands_for("{name}"): '
        "see opkiln's docs/missing-op.md."
    )


def _calls(program: ExportedProgram) -> list[Any]:
    graphs = [it.graph for it in program.graph_module.modules() if hasattr(it, "graph")]
    return [node for graph in graphs for node in graph.nodes if name_of(node.target)]


def line_of_op(program: ExportedProgram, text: str) -> str:
    """Where the model calls the first op that ``text`` names, as lines to append, or ""."""
    calls = _calls(program)
    for name in re.findall(r"(?:\w+::|aten\.|ops\.\w+\.)(\w+)", text):
        for node in calls:
            if str(name_of(node.target)).partition("::")[2].rstrip("_") == name.rstrip("_"):
                return _model_line(node.meta.get("stack_trace") or "") or _layer_of(node)
    return ""


def _layer_of(node: Any) -> str:
    """For a model that is made only of torch's own modules."""
    name, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    return f"\n  in the layer {name} ({kind})" if name else ""


def _lines_that_narrow_a_size(trace: Callable[[], object]) -> str:
    """Export finds such a conflict only after the model has run, so this traces it again."""
    lines, depth = [], len(traceback.extract_stack())

    def note(record: logging.LogRecord) -> bool:
        if "[guard added]" in str(record.msg):
            lines.append(_model_line("".join(traceback.format_stack()[depth:])))
        return False

    logger = logging.getLogger("torch.fx.experimental.symbolic_shapes")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addFilter(note)
    try:
        with contextlib.suppress(Exception), contextlib.redirect_stderr(io.StringIO()):
            trace()
    finally:
        logger.removeFilter(note)
        logger.setLevel(level)
    return "".join([*dict.fromkeys(filter(None, lines))][:_MAX_LINES])


def _shorten(error: BaseException) -> str:
    text = str(error).strip()
    if (noise := _NOISE.search(text)) and noise.start():
        text = text[: noise.start()]
    lines = [line.rstrip()[:_MAX_WIDTH] for line in text.splitlines() if line.strip()]
    return "\n  ".join(lines[:_MAX_LINES]) or type(error).__name__


def _model_line(stack: str) -> str:
    """The innermost frame of a printed stack that is the model's, as lines to append, or ""."""
    standard = Path(sysconfig.get_path("stdlib"))
    for file, line, code in reversed(_FRAME.findall(stack)):
        if not _NOT_THE_MODEL.search(file) and standard not in Path(file).parents[:2]:
            return f"\n  at {file}:{line}: {code.strip()}"
    return ""
