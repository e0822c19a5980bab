"""Quantizes a model by a policy, with calibration if the policy asks for it."""

import contextlib
import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from opkiln._quant.calibrate import budget, text
from opkiln._quant.calibrate.compensate import Compensation
from opkiln._quant.calibrate.distill import distill
from opkiln._quant.calibrate.examples import (
    LESSON_TOKENS,
    MODEL_ERRORS,
    Example,
    examples_of,
    is_language_model,
)
from opkiln._quant.calibrate.fisher import measure_fishers, solve_embeddings
from opkiln._quant.calibrate.folding import find_folds
from opkiln._quant.calibrate.layer import SMOOTHED, Layer
from opkiln._quant.calibrate.objective import Outputs, Predictions, Target, float_outputs
from opkiln._quant.calibrate.settings import SMOOTHED_SETTING, Calibration
from opkiln._quant.calibrate.trace import find_stages
from opkiln._quant.convert import is_conv1d
from opkiln._quant.experts import opened_experts
from opkiln._quant.layers import restore_float
from opkiln._quant.model import (
    Job,
    Reader,
    Report,
    describe,
    plan_jobs,
    quantize_layers,
    rows_in_memory,
)
from opkiln._quant.rules import Policy, Scheme

_PROBE_TOKENS = 16


def quantize_model(
    model: nn.Module,
    policy: Policy,
    reader_of: Callable[[nn.Module], Reader | None] = lambda _module: None,
    complete: Callable[[], object] = lambda: None,
    may_smooth: bool = True,
) -> Report:
    """``complete`` makes the model fit to run once its layers are quantized.

    Smoothing rescales layers' inputs, so it is wrong for a model that is yet to get an adapter.
    """
    with opened_experts(model):
        if policy.calibration is not None:
            return _quantize_calibrated(model, policy, reader_of, complete, may_smooth)
        report = quantize_layers(model, policy, reader_of)
        complete()
        return report


def _quantize_calibrated(
    model: nn.Module,
    policy: Policy,
    reader_of: Callable[[nn.Module], Reader | None],
    complete: Callable[[], object],
    may_smooth: bool,
) -> Report:
    settings = policy.calibration
    assert settings is not None
    jobs = [job for job in plan_jobs(model, policy) if isinstance(job.plan, Scheme)]
    if not jobs:
        raise ValueError("calibration and size_mb need float layers, and none is left to quantize")
    examples = _given_examples(model, settings)
    layers = [_layer_of(job, reader_of(job.modules[0])) for job in jobs]
    with torch.inference_mode(False), torch.no_grad(), _undone_on_error(model, jobs):
        # The plainly rounded model is small, and can run while the float one is on disk.
        report = quantize_layers(model, policy, reader_of)
        complete()
        with _in_eval_mode(model), _moved(model, layers[0].weight.device, settings.device):
            free = [layer for layer in layers if not policy.sets_bits(layer.names)]
            _calibrate(model, layers, free, examples, settings, may_smooth)
    if hasattr(model, "config_class") and any(SMOOTHED in layer.notes for layer in layers):
        setattr(model.config, SMOOTHED_SETTING, True)
    return _updated(report, model, layers)


def _token_count(model: nn.Module, settings: Calibration) -> int:
    """Every token's activations are in memory at once, so a wide model takes fewer by default."""
    widths = (it.in_features for it in model.modules() if isinstance(it, nn.Linear))
    return settings.tokens or (16384 if max(widths, default=0) <= 4096 else 8192)


def _given_examples(model: Any, settings: Calibration) -> list[Example] | None:
    """None if the model is to write them."""
    data = settings.data
    if data is not None and not text.is_text(data):
        return examples_of(model, data)
    if not is_language_model(model):
        cause = "size_mb measures them" if data is None else "text is for a causal language model"
        raise ValueError(f"calibration must be example inputs of {type(model).__name__}: {cause}")
    if data in (None, "self"):
        return None
    tokens = _token_count(model, settings)
    return text.text_examples(model, data, settings.find_tokenizer(), tokens)


def _layer_of(job: Job, stored: Reader | None) -> Layer:
    assert isinstance(job.plan, Scheme)
    read = stored or rows_in_memory(job.modules[0], job.modules[0].weight)

    def read_transposed(rows: slice) -> torch.Tensor:
        return read(slice(None)).T[rows]

    twins = {module: copy.copy(module) for module in job.modules}
    reader = read_transposed if is_conv1d(job.modules[0]) else read
    return Layer(job.modules, job.names, job.plan, reader, twins)


def _calibrate(
    model: Any,
    layers: list[Layer],
    free: list[Layer],
    examples: list[Example] | None,
    settings: Calibration,
    may_smooth: bool,
) -> None:
    device = layers[0].weight.device
    generator = torch.Generator().manual_seed(settings.seed)

    def run(example: Example) -> Any:
        try:
            return example.run(model, device)
        except MODEL_ERRORS as error:
            if isinstance(error, torch.OutOfMemoryError) or torch.is_grad_enabled():
                raise
            raise ValueError(f"calibration: the model fails on an example: {error}") from error

    spare = None if settings.size_mb is None else budget.spare_bytes(model, free, settings.size_mb)
    if examples is None:
        tokens = _token_count(model, settings)
        with _at_eight_bits(layers):
            examples = text.written_examples(model, settings.find_tokenizer(), tokens, generator)
    probe = functools.partial(run, examples[0].shortened(_PROBE_TOKENS))
    stages = find_stages(model, layers, probe)
    lessons = [example.shortened(LESSON_TOKENS) for example in examples]
    if spare is not None:
        sensitivities = budget.measure_sensitivities(model, free, lessons, run, generator)
        budget.choose_widths(free, sensitivities, spare)
        for layer in free:
            layer.round_plainly(layer.scheme)
    folds = find_folds(model, layers, stages, probe) if may_smooth else {}
    fishers = {}
    if not is_language_model(model):  # That has no room for every layer's matrices at once.
        fishers = measure_fishers(model, layers, examples, run, generator)
        solve_embeddings(fishers)

    def target_of(example: Example, is_float: bool) -> Target | None:
        output = run(example)
        if not is_float:
            return None
        if not is_language_model(model):
            return Outputs(float_outputs(example, output))
        logits = output.logits[:, :LESSON_TOKENS] if example.is_text else output.logits
        return Predictions.of(example.rows_of(logits))

    targets = Compensation(model, layers, stages, folds, fishers).run(examples, target_of)
    distill(model, layers, list(zip(lessons, targets, strict=True)), run, generator)


@contextlib.contextmanager
def _at_eight_bits(layers: list[Layer]) -> Iterator[None]:
    """Nearly the float model, in a quarter of its memory."""
    narrow = {layer: layer.weight for layer in layers if layer.weight.bits < 8}
    for layer in narrow:
        layer.round_plainly(Scheme(bits=8))
    yield
    for layer, weight in narrow.items():
        layer.hold(weight)


@contextlib.contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    # Weakly, or each layer's plainly rounded weight would outlive its replacement.
    modes = weakref.WeakKeyDictionary({module: module.training for module in model.modules()})
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextlib.contextmanager
def _moved(model: nn.Module, home: torch.device, device: torch.device | None) -> Iterator[None]:
    if device is None or device == home:
        yield
        return
    model.to(device)
    try:
        yield
    finally:
        model.to(home)


@contextlib.contextmanager
def _undone_on_error(model: nn.Module, jobs: list[Job]) -> Iterator[None]:
    """Bad examples may show only deep in the model, and must not cost the user its weights."""
    weights = {module: module.weight for job in jobs for module in job.modules}
    values = [(parameter, parameter.data) for parameter in model.parameters()]
    try:
        yield
    except BaseException:
        for module, weight in weights.items():
            if "packed" in module._modules:
                restore_float(module, weight)
        for parameter, data in values:
            parameter.data = data
        raise


def _updated(report: Report, model: nn.Module, layers: list[Layer]) -> Report:
    layer_of = {module: layer for layer in layers for module in layer.modules}
    entries = []
    for entry in report:
        module = model.get_submodule(entry.name)
        if layer := layer_of.get(module):
            detail = ", ".join([describe(module, layer.scheme), *layer.notes])
            size = layer.weight.nbytes if entry.bytes_after else 0
            entry = dataclasses.replace(entry, detail=detail, bytes_after=size)
        entries.append(entry)
    return Report(entries)
