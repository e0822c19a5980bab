"""The one place with torch's private names.

A later torch may lack any of them. Each is looked up with a slower public way to do the same, or
else with a stand-in that fails when it is used, so ``import opkiln`` never depends on one.
"""

import contextlib
import functools
import operator
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import forward_ad


def _find(name: str, otherwise: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return functools.partial(_refuse, name) if otherwise is None else otherwise


def _refuse(name: str, *_args: Any, **_kwargs: Any) -> Any:
    raise RuntimeError(
        f"this needs {name.replace(':', '.')}, which torch {torch.__version__} doesn't have; "
        "upgrade opkiln, or install an earlier torch"
    )


def _has(owner: object, *names: str) -> bool:
    return all(hasattr(owner, name) for name in names)


# Ops.

_AN_OP = torch.ops.aten.neg.default


def is_overload(target: object) -> bool:
    """Whether this is an op with its overload chosen, such as ``torch.ops.aten.neg.default``."""
    return isinstance(target, type(_AN_OP))


def written_arguments(overload: Any) -> list[str]:
    return [arg.name for arg in overload._schema.arguments if arg.is_write]


def default_arguments(overload: Any) -> dict[str, Any]:
    return {
        it.name: it.default_value for it in overload._schema.arguments if it.has_default_value()
    }


def bind_arguments(overload: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Each argument of a call by name, in the schema's order, with the defaults filled in."""
    names = [arg.name for arg in overload._schema.arguments]
    given = default_arguments(overload) | dict(zip(names, args, strict=False)) | kwargs
    return {name: given[name] for name in names}


def name_of(target: Any) -> str | None:
    """That of an op of torch's or of ExecuTorch's, as in ``aten::neg``, or else None."""
    return getattr(getattr(target, "_schema", None), "name", None)


# call_boxed(handle_of(op), *args) is op(*args) without its slow search for __torch_function__.
call_boxed: Callable[..., Any] = operator.call
handle_of: Callable[[Any], Any] = lambda op: op  # noqa: E731
if _has(torch._C, "_dispatch_call_boxed") and _has(_AN_OP, "_handle"):
    call_boxed = _find("torch._C:_dispatch_call_boxed")
    handle_of = operator.attrgetter("_handle")


def _check_now(condition: Any, message: Callable[[], str] | None = None) -> None:
    if not condition:
        raise RuntimeError(message() if message else "a size is out of its range")


# Asserts something of sizes. Where they are symbolic, it adds no guard.
check: Callable[..., None] = _find("torch:_check", _check_now)


# PyTorch's own 4-bit product, which the benchmarks time.
pack_int4_for_cpu = _find("torch:_convert_weight_to_int4pack_for_cpu")
int4_matmul_for_cpu = _find("torch:_weight_int4pack_mm_for_cpu")


# Tensors, and containers of them.

make_wrapper_subclass = _find("torch:Tensor._make_wrapper_subclass")
version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")  # It counts writes.
base_of: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")

tree_flatten = _find("torch.utils._pytree:tree_flatten")
tree_leaves = _find("torch.utils._pytree:tree_leaves")
tree_map_only = _find("torch.utils._pytree:tree_map_only")
tree_unflatten = _find("torch.utils._pytree:tree_unflatten")


# Autograd and its transforms.


def _search_for_requires_grad(*args: Any) -> bool:
    items = (item for arg in args for item in (arg if isinstance(arg, list | tuple) else [arg]))
    return any(isinstance(item, torch.Tensor) and item.requires_grad for item in items)


any_requires_grad = _find("torch._C:_any_requires_grad", _search_for_requires_grad)
# A guard that skips autograd kernels for as long as it lives. A `with` would cost two more calls.
below_autograd = _find("torch._C:_AutoDispatchBelowAutograd", contextlib.nullcontext)
_in_torch_func = _find("torch._C:_are_functorch_transforms_active", lambda: False)
_can_see_transforms = _has(torch._C, "_are_functorch_transforms_active") and _has(
    forward_ad, "_current_level"
)


def may_be_transformed() -> bool:
    """Whether ``torch.func`` or forward mode is on, where ``requires_grad`` doesn't tell all."""
    return not _can_see_transforms or _in_torch_func() or forward_ad._current_level >= 0


def _keys_after(name: str) -> Callable[[Any], Any]:
    after = getattr(torch._C, name, None)
    if after is None:
        return lambda keys: keys.remove(keys.highestPriorityTypeId())
    return lambda keys: keys & after


# Each gives the dispatch keys with which a kernel of that key calls the next one.
keys_after_autograd = _keys_after("_after_autograd_keyset")
keys_after_version_counter = _keys_after("_after_ADInplaceOrView_keyset")

_SingleLevelFunction = _find(
    "torch.autograd.function:_SingleLevelFunction", torch.autograd.Function
)
_single_level = _find("torch._functorch.utils:enable_single_level_autograd_function")
_set_forward_mode = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled")


def kernel_function(
    name: str, forward: Callable[..., Any], backward: Callable[..., Any]
) -> Callable[..., Any]:
    """The ``apply`` of an ``autograd.Function`` that an op's autograd kernel can call.

    ``torch.func`` runs that kernel once for each of its levels, as it does those of aten's ops, so
    there the function must record on one level only.
    """
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    plain: Any = type(name, (torch.autograd.Function,), dict(methods))
    for_one_level: Any = type(name, (_SingleLevelFunction,), dict(methods))

    def apply(*args: Any) -> Any:
        if not _in_torch_func():
            return plain.apply(*args)
        with _single_level():
            return for_one_level.apply(*args)

    return apply


@contextlib.contextmanager
def outer_levels_recording() -> Iterator[None]:
    """For that function's forward, where autograd is off but outer transforms still need it."""
    if _in_torch_func():
        with torch.enable_grad(), _set_forward_mode(True):
            yield
    else:
        yield


def without_autocast(device: str, key: str) -> Any:
    """As ``torch.autocast(device, enabled=False)``, but quicker, and it leaves no trace."""
    if not _has(torch._C, "_ExcludeDispatchKeyGuard", "DispatchKeySet", "DispatchKey"):
        return torch.autocast(device, enabled=False)
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
    return torch._C._ExcludeDispatchKeyGuard(keys)


# Tracing. These modules are slow to import, so each waits for its first use.


@contextlib.contextmanager
def recording_ops() -> Iterator[list[Any]]:
    """Lists the ops that are called. A composite op shows as those that it is made of."""
    called = []

    def dispatch(_mode: Any, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        called.append(op)
        return op(*args, **(kwargs or {}))

    base = _find("torch.utils._python_dispatch:TorchDispatchMode")
    with torch.inference_mode(False), type("Recorder", (base,), {"__torch_dispatch__": dispatch})():
        yield called


def capturing_dynamic_shapes() -> Any:
    """Lets ``torch.compile`` keep an op whose output's size depends on the data."""
    return _find("torch._dynamo.config:patch")(capture_dynamic_output_shape_ops=True)


@contextlib.contextmanager
def functionalizing_without_views() -> Iterator[None]:
    with (
        _find("torch._export.config:patch")(enable_auto_functionalized_v2_for_export=False),
        _find("torch._inductor.config:patch")(enable_auto_functionalized_v2=False),
    ):
        yield


def depends_on_data(size: Any) -> bool:
    """Whether a traced size is known only when the program runs."""
    return isinstance(size, torch.SymInt) and size.node.hint is None
