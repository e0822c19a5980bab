"""One pass over the examples, in which each layer is quantized when they have all reached it.

Each example runs twice, side by side: through the layers that are already quantized, and through
the float ones. A layer is fitted to give the second's output from the first's input.
"""

import contextlib
import copy
import dataclasses
import functools
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from opkiln._base.progress import steps
from opkiln._quant.calibrate.drift import Inputs, drift_of, first_half
from opkiln._quant.calibrate.examples import LESSON_TOKENS, Example, is_language_model
from opkiln._quant.calibrate.experts import Routed, solve_experts
from opkiln._quant.calibrate.fisher import Fisher
from opkiln._quant.calibrate.folding import Fold
from opkiln._quant.calibrate.gptq import Solver
from opkiln._quant.calibrate.hessian import Moments
from opkiln._quant.calibrate.layer import SMOOTHED, Layer, replacing_forward
from opkiln._quant.calibrate.lockstep import Call
from opkiln._quant.calibrate.memory import release_freed_memory
from opkiln._quant.calibrate.smoothing import choose_smoothing, needs_float_activations
from opkiln._quant.calibrate.trace import Residual, Stage, input_of
from opkiln._quant.expert_linear import float_product
from opkiln._quant.weight import join_rows, row_blocks

_LARGE_INPUT = 2**22  # Bytes. With smaller ones, releasing memory costs more time than it is worth.
_DAMPING = 0.01
_TEXT_DAMPING = 0.2
# A tied embedding pays for every move of the output layer's weight, whatever the inputs say.
_TIED_DAMPING = 0.3


def _drifts_at_output(stage: Stage) -> bool:
    """Whether drift is measured after the layer: a residual joins there, or it is narrower."""
    outputs, inputs = stage.layers[0].weight.shape
    return len(stage.layers) == 1 and (stage.residual is not None or outputs < inputs)


class Compensation:
    def __init__(
        self,
        model: Any,
        layers: list[Layer],
        stages: list[Stage],
        folds: dict[Stage, Fold],
        fishers: dict[Layer, Fisher],
    ) -> None:
        stages = [*stages, *(Stage([layer]) for layer in layers if layer.is_of_experts)]
        self._layers, self._stages, self._folds = layers, stages, folds
        self._fishers = fishers
        self._routed: dict[Layer, list[Routed]] = defaultdict(list)
        self._device = layers[0].weight.device
        self._output_layer = model.get_output_embeddings() if is_language_model(model) else None
        # A model of text will meet other kinds of it, whose features correlate differently.
        is_for_text = getattr(model, "main_input_name", None) == "input_ids"
        self._shrinkage = 0.04 if is_for_text else 0.002
        self._damping = _TEXT_DAMPING if is_for_text else _DAMPING
        self._pending = {it: stage for stage in stages for it in stage.layers}
        self._moments = {it: Moments(it.layers[0].name, not is_for_text) for it in stages}
        self._smoothing: dict[Layer, torch.Tensor] = {}  # Folded at the end, for the float calls.
        self._in_float: dict[Layer, torch.Tensor] = {}  # The few weights that are in use.
        self._calls: dict[threading.Thread, tuple[Call, Example, bool]] = {}

    def run(self, examples: list[Example], call: Callable[[Example, bool], Any]) -> list[Any]:
        """What ``call(example, is_float)`` gave for each example in float."""
        with contextlib.ExitStack() as stack:
            for layer in self._layers:
                for module in layer.modules:
                    forward = functools.partial(self._forward, layer, module, module.forward)
                    stack.enter_context(replacing_forward(module, forward))
            for residual in {stage.residual for stage in self._stages if stage.residual}:
                keep = functools.partial(self._keep, residual)
                stack.enter_context(residual.norm.register_forward_hook(keep, with_kwargs=True))
            pairs = [
                (self._start(it, False, call, stack), self._start(it, True, call, stack))
                for it in examples
            ]
            for _ in steps(self._stages, "Calibrating", "layer"):
                places = {it.waits_at for pair in pairs for it in pair}
                if stage := next((it for it in self._stages if it in places), None):
                    self._pass(stage, examples, pairs)
        self._in_float.clear()
        release_freed_memory()
        for stage in self._stages:
            if stage.layers[0] in self._pending:
                self._solve(stage)
        for stage, fold in self._folds.items():
            if (scales := self._smoothing.get(stage.layers[0])) is not None:
                fold.divide_output(scales)
        return [in_float.result for _, in_float in pairs]

    def _start(
        self, example: Example, is_float: bool, function: Any, stack: contextlib.ExitStack
    ) -> Call:
        call = Call(functools.partial(function, example, is_float))
        self._calls[call.thread] = (call, example, is_float)
        stack.callback(call.close)
        call.advance()
        return call

    def _keep(self, residual: Residual, _norm: Any, args: Any, kwargs: Any, output: Any) -> None:
        call = self._calls[threading.current_thread()][0]
        call.residual = residual, output if residual.is_output else input_of(args, kwargs)

    def _measure(
        self, stage: Stage, examples: list[Example], pairs: list[tuple[Call, Call]]
    ) -> None:
        def inputs_of(call: Call, example: Example) -> Inputs:
            residual = None
            if call.residual is not None and call.residual[0] == stage.residual:
                residual = example.rows_of(call.residual[1])
            return Inputs(example.rows_of(call.input), residual)

        w = self._float_weight(stage.layers[0]).float() if _drifts_at_output(stage) else None
        for index, (example, (call, in_float)) in enumerate(zip(examples, pairs, strict=True)):
            if call.waits_at is not stage:
                continue
            found, drift = inputs_of(call, example), None
            if in_float.waits_at is stage:
                drift = drift_of(found, inputs_of(in_float, example), w)
            # A layer with a residual gives no keys or values.
            ends = None if stage.residual else example.ends_of(call.input)
            half = first_half(index, len(examples), len(found.x))
            self._moments[stage].add(found.x, ends, drift, half)

    def _pass(self, stage: Stage, examples: list[Example], pairs: list[tuple[Call, Call]]) -> None:
        self._in_float.clear()
        if not stage.layers[0].is_of_experts:
            self._measure(stage, examples, pairs)
        release_freed_memory()
        self._solve(stage)
        # The quantized calls go first, and so are gone when the float output layer is read.
        for call in (
            it for side in zip(*pairs, strict=True) for it in side if it.waits_at is stage
        ):
            call.advance()
            # One that has ended has been through the output layer, which is the largest.
            if call.input is None or call.input.nbytes >= _LARGE_INPUT:
                release_freed_memory()

    def _forward(self, layer: Layer, module: Any, quantized: Any, *args: Any, **kwargs: Any) -> Any:
        call, example, is_float = self._calls[threading.current_thread()]
        if layer.is_of_experts:
            if (stage := self._pending.get(layer)) is not None:
                self._routed[layer] += [] if is_float else [(example, args[0], args[1])]
                call.wait(stage, args[0])
            if not is_float:
                return quantized(*args)
            return float_product(self._float_weight(layer).unflatten(0, (module.count, -1)), *args)
        if module not in layer.linears:
            in_float = functools.partial(self._float_embedding, layer, module)
            return (in_float if is_float else quantized)(*args, **kwargs)
        x = input_of(args, kwargs)
        if x.shape[-1:] != (module.in_features,):
            return quantized(x)  # For its error.
        if (stage := self._pending.get(layer)) is not None:
            if not stage.is_late:
                call.wait(stage, x)
            elif not is_float:
                self._moments[stage].add(example.rows_of(x))
        if (
            module is self._output_layer
            and example.is_text
            and x.shape[:-1] == example.args[0].shape
        ):
            x = x[:, : LESSON_TOKENS if is_float else 1]  # No other logits are read.
        if is_float:
            return self._float_linear(layer, x, module.bias)
        scales = self._smoothing.get(layer)
        return quantized(x if scales is None else (x / scales).to(x.dtype))

    def _float_weight(self, layer: Layer) -> torch.Tensor:
        if layer not in self._in_float:
            self._in_float[layer] = layer.read(slice(None)).to(self._device)
        return self._in_float[layer]

    def _float_linear(self, layer: Layer, x: torch.Tensor, bias: Any) -> torch.Tensor:
        w = self._float_weight(layer)
        blocks = row_blocks(*w.shape)
        if len(blocks) == 1:
            y = F.linear(x.float(), w.float()).to(x.dtype)
        else:
            y = x.new_empty(*x.shape[:-1], len(w))
            for rows in blocks:
                y[..., rows] = F.linear(x.float(), w[rows].float())
        return y if bias is None else y.add_(bias)

    def _float_embedding(self, layer: Layer, module: Any, *args: Any, **kwargs: Any) -> Any:
        twin = copy.copy(layer.float_twins[module])
        twin._parameters = module._parameters | {"weight": self._float_weight(layer)}
        twin._buffers = module._buffers
        return type(twin).forward(twin, *args, **kwargs).to(module.dtype)

    def _solve(self, stage: Stage) -> None:
        moments = self._moments.pop(stage)
        for layer in stage.layers:
            del self._pending[layer]
        first = stage.layers[0]
        if first.is_of_experts:
            solve_experts(first, self._routed.pop(first, []), self._shrinkage, self._damping)
            return
        if moments.rows == 0:
            for layer in stage.layers:
                layer.notes.append("not calibrated: no example gave it an input")
            return
        drifts = moments.take_drifts()
        damping = _TIED_DAMPING if first.is_tied_to_embedding else self._damping
        hessian = moments.take_hessian(self._shrinkage, damping)
        scales = torch.ones(len(hessian), device=self._device)
        if fold := self._folds.get(stage):
            w = torch.cat([self._float_weight(layer) for layer in stage.layers]).float()
            scales = fold.limit(choose_smoothing(w, hessian, first.scheme, first.weight.group_size))
            del w
        sizes = {layer.weight.group_size for layer in stage.layers}
        solvers = {size: Solver(hessian, scales, size) for size in sizes}
        del hessian
        release_freed_memory()
        drift = None if drifts is None else solvers[first.weight.group_size].least_squares(drifts)
        del drifts
        for layer in stage.layers:
            w, parts = self._float_weight(layer), []
            solver, dtype = solvers[layer.weight.group_size], layer.weight.scales.dtype
            bands = self._fishers.pop(layer).take_bands() if layer in self._fishers else []
            blocks = [(it, None) for it in row_blocks(*w.shape)]
            for rows, fisher in bands or blocks:
                wanted = w[rows].float()
                if drift is not None:
                    wanted = wanted + (drift[rows] if _drifts_at_output(stage) else wanted @ drift)
                parts.append(solver.quantize(wanted, layer.scheme, dtype, fisher))
            layer.hold(join_rows(parts))
            layer.notes.append("calibrated")
            if (scales != 1).any():
                self._smoothing[layer] = scales
                layer.notes.append(SMOOTHED)
        self._choose_activations(stage, torch.cat(moments.samples) / scales, scales)

    def _choose_activations(self, stage: Stage, x: torch.Tensor, scales: torch.Tensor) -> None:
        def suffers(layer: Layer) -> bool:
            rows = min(layer.weight.out_features, 512)
            w = self._float_weight(layer)[:rows] * scales
            return needs_float_activations(x, w, layer.weight.narrow(0, 0, rows).dequantize())

        rounding = [layer for layer in stage.layers if layer.scheme.activations == "int8"]
        if any(map(suffers, rounding)):  # All or none, so that they can still be joined.
            for layer in rounding:
                layer.scheme = dataclasses.replace(layer.scheme, activations="float")
                layer.notes.append("outlier features rule out int8 activations")
                for module in layer.linears:
                    module.activations = "float"
