"""Checks of an op under vmap, torch.func's gradients, forward mode and autocast."""

from collections.abc import Sequence

import torch
from torch.autograd import forward_ad

from opkiln._ops.autograd import is_differentiable
from opkiln._ops.declaration import Argument, dtype_name
from opkiln._testing.call import Call, Kernel, Results, dense
from opkiln._testing.compare import errors_naming
from opkiln._testing.gradients import differentiable_inputs, gradients_of, noise, output_gradients
from opkiln._testing.kernels import Inapplicable, Subject

_BATCH = 3


def _run(call: Call, tensors: Sequence[torch.Tensor]) -> Results:
    return call.apply(call.op.packet.default, call.values_with(tensors))


def _copies(call: Call) -> list[torch.Tensor]:
    return [dense(*item) for item in call.tensors]


def _loss(call: Call, results: Results) -> torch.Tensor:
    """A number whose gradient for each output is that of ``output_gradients``."""
    weights = output_gradients(call, results)
    return sum(((results[name] * weights[name]).sum() for name in weights), torch.tensor(0.0))


def _batch(arg: Argument, tensor: torch.Tensor) -> torch.Tensor:
    """Samples that differ, but stay close to what the op is known to take."""
    samples = [tensor.roll(shift, 0) if tensor.dim() else tensor for shift in range(_BATCH)]
    if arg.batchable and tensor.is_floating_point():  # So that a mean over the batch shows.
        samples = [sample / 2**index for index, sample in enumerate(samples)]
    return torch.stack(samples)


def _check_batch(subject: Subject, mapped: set[int]) -> None:
    call = subject.call
    dims = tuple(0 if index in mapped else None for index in range(len(call.tensors)))
    variable = differentiable_inputs(call)

    def results_by(use_vmap: bool) -> Results:
        tensors = [
            (_batch if index in mapped else dense)(*item) for index, item in enumerate(call.tensors)
        ]
        inputs = [tensors[index].requires_grad_() for index in variable.values()]
        if use_vmap:
            results = torch.vmap(lambda *sample: _run(call, sample), dims)(*tensors)
        else:
            each = [
                _run(
                    call,
                    [it if dim is None else it[n] for it, dim in zip(tensors, dims, strict=True)],
                )
                for n in range(_BATCH)
            ]
            results = {name: torch.stack([it[name] for it in each]) for name in each[0]}
        if not (loss := _loss(call, results)).requires_grad:
            return results
        found = torch.autograd.grad(loss, inputs, materialize_grads=True)
        return results | {f"grad_{name}": it for name, it in zip(variable, found, strict=True)}

    try:
        expected = results_by(use_vmap=False)
    except RuntimeError as error:  # As when the samples' results differ in size.
        raise Inapplicable(f"a loop over the samples fails: {error}") from None
    actual = results_by(use_vmap=True)
    if lost := expected.keys() - actual.keys():
        raise AssertionError(f"{min(lost)} is lost")
    subject.tolerance.check(actual, expected)


def check_vmap(subject: Subject) -> str:
    args = [arg for arg, _ in subject.call.tensors]
    written = {index for index, arg in enumerate(args) if arg.role == "mutated"}
    batchable = {index for index, arg in enumerate(args) if arg.batchable}
    choices = [batchable or {0}, {min(batchable or {0})}, set(range(len(args)))]
    checked, reasons = 0, []
    for mapped in {frozenset(it | written) for it in choices}:
        names = ", ".join(dict.fromkeys(args[index].name for index in sorted(mapped)))
        try:
            with errors_naming(f"mapped over {names}"), torch.enable_grad():
                _check_batch(subject, set(mapped))
            checked += 1
        except Inapplicable as reason:
            reasons.append(reason)
    if checked == 0:
        raise reasons[0]
    return f"{'one call' if batchable else 'a call for each sample'} matches a loop"


def check_func_grad(subject: Subject) -> str:
    call, variable = subject.call, differentiable_inputs(subject.call)
    kernel = Kernel("cpu", call.op.cpu_kernel)
    expected = gradients_of(call, call.op.packet.default, kernel) if variable else None
    if expected is None:
        raise Inapplicable("the op declares no gradient")

    def losses(*tensors: torch.Tensor) -> torch.Tensor:
        loss = _loss(call, _run(call, tensors))
        return torch.stack([loss, -loss])

    def as_results(found: Sequence[torch.Tensor]) -> Results:
        return dict(zip(expected, found, strict=True))

    indices = tuple(variable.values())
    with errors_naming("torch.func.grad"):
        found = torch.func.grad(lambda *tensors: losses(*tensors)[0], indices)(*_copies(call))
        subject.tolerance.check(as_results(found), expected)
    with errors_naming("torch.func.jacrev"):
        found = torch.func.jacrev(losses, indices)(*_copies(call))
        subject.tolerance.check(as_results([it[0] for it in found]), expected)
        subject.tolerance.check(as_results([-it[1] for it in found]), expected)
    return "grad and jacrev match autograd"


def check_forward_mode(subject: Subject) -> str:
    call, refused = subject.call, []
    for index, (arg, tensor) in enumerate(call.tensors):
        if arg.constant or not tensor.is_floating_point():
            continue
        tensors = _copies(call)
        with forward_ad.dual_level():
            tensors[index] = forward_ad.make_dual(tensors[index], noise(tensor, index))
            try:
                results = _run(call, tensors)
            except NotImplementedError:
                refused.append(arg.name)
                continue
            for output in filter(is_differentiable, call.op.outputs + call.op.mutated):
                if output.name in results:
                    raise AssertionError(f"{output.name} dropped the tangent of {arg.name}")
    if not refused:
        raise Inapplicable("no result depends smoothly on an input")
    return f"refused for {', '.join(dict.fromkeys(refused))}"


def check_autocast(subject: Subject) -> str:
    """Gives the op each float32 input in turn as an earlier op under autocast would."""
    lower = torch.bfloat16
    call = subject.call.cast(torch.float32)
    floats = [
        index
        for index, (arg, tensor) in enumerate(call.tensors)
        if tensor.dtype == torch.float32 and arg.role == "input"
    ]
    if not floats:
        raise Inapplicable("no input is float32")
    for index in floats:
        with errors_naming(f"with {call.tensors[index][0].name} in {dtype_name(lower)}"):
            _check_lowered(
                subject, call.with_tensor(index, call.tensors[index][1].to(lower)), lower
            )
    return f"inputs in {dtype_name(lower)}"


def _check_lowered(subject: Subject, call: Call, lower: torch.dtype) -> None:
    is_product = any(arg.autocast for arg, _ in call.tensors)
    rounded = [it.to(lower) if arg.autocast else it for arg, it in call.tensors]
    explicit = Call(call.op, call.values_with(rounded))
    # What a user would pass with no autocast: these inputs, or else the same values in float32.
    for cast in (explicit, explicit.cast(torch.float32)):
        try:
            expected = _run(cast, _copies(cast))
        except RuntimeError:
            continue
        with torch.autocast("cpu", lower):
            actual = _run(call, _copies(call))
        subject.tolerance.check(actual, expected, any_precision=is_product)
        return
