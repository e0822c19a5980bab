"""Puts other functions in the place of a library's, and back."""

import contextlib
import importlib
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

# A module's globals, a name among them, and what it meant before.
Binding = tuple[dict[str, Any], str, Any]


def rebind(functions: Sequence[Any], package: str = "") -> list[Binding]:
    """Points every global of `package`'s modules that holds torchvision's function at ours."""
    theirs = importlib.import_module("torchvision.ops")
    ours = {id(getattr(theirs, function.__name__)): function for function in functions}
    # For a caller who imported batched_nms itself, which hands its work to these.
    for name in ("_batched_nms_vanilla", "_batched_nms_coordinate_trick"):
        if hasattr(theirs.boxes, name):
            ours[id(getattr(theirs.boxes, name))] = ours[id(theirs.batched_nms)]
    bindings = [
        (vars(module), name, value)
        for module_name, module in list(sys.modules.items())
        if issubclass(type(module), types.ModuleType) and module_name.startswith(package)
        for name, value in list(vars(module).items())
        if ours.get(id(value), value) is not value
    ]
    for namespace, name, value in bindings:
        namespace[name] = ours[id(value)]
    return bindings


def restore(bindings: list[Binding]) -> None:
    while bindings:
        namespace, name, value = bindings.pop()
        namespace[name] = value


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of a class or a module for the length of a block."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
