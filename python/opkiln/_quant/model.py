"""Quantizes a whole model in place."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from opkiln._base import checks
from opkiln._quant.convert import (
    PackedLayer,
    convert_layer,
    is_conv1d,
    matrix_shape,
    needed_in_float,
    obstacle_to,
)
from opkiln._quant.expert_linear import ExpertLinear
from opkiln._quant.experts import QuantizedExperts
from opkiln._quant.layers import WeightStore
from opkiln._quant.levels import describe_levels
from opkiln._quant.rules import Policy, Scheme
from opkiln._quant.weight import PackedWeight, quantize_rows

# Supplies rows of a weight that is still on disk.
Reader = Callable[[slice], torch.Tensor]


@dataclasses.dataclass(frozen=True)
class LayerReport:
    """What became of one layer. A weight that layers share counts towards the first one's bytes."""

    name: str
    kind: str
    quantized: bool
    detail: str
    bytes_before: int
    bytes_after: int


class Report(tuple[LayerReport, ...]):
    """A :class:`LayerReport` for each layer that has a weight matrix. It prints as a table."""

    __slots__ = ()

    def summary(self) -> str:
        done = sum(layer.quantized for layer in self)
        before = sum(layer.bytes_before for layer in self) / 1e6
        after = sum(layer.bytes_after for layer in self) / 1e6
        return f"quantized {done} of {len(self)} layers: {before:.1f} MB to {after:.1f} MB"

    def __str__(self) -> str:
        rows = [(layer.name or "(model)", layer.kind, layer.detail) for layer in self]
        widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
        lines = [f"{name:{widths[0]}}  {kind:{widths[1]}}  {detail}" for name, kind, detail in rows]
        return "\n".join([*lines, self.summary()])


# Pickles name classes by these paths, so they must be the public ones.
LayerReport.__module__ = Report.__module__ = "opkiln"


def _matrices(module: nn.Module) -> list[torch.Tensor]:
    own = module.parameters(recurse=False)
    return [tensor for tensor in own if not nn.parameter.is_lazy(tensor) and tensor.dim() >= 2]


def _layers(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Each module that has a weight matrix, with all the names that it goes by."""
    names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        is_layer = isinstance(module, nn.Linear | nn.Embedding | ExpertLinear)
        if is_layer or (_matrices(module) and not isinstance(module, QuantizedExperts)):
            names[module].append(name)
    return names


@dataclasses.dataclass
class Job:
    """Layers that share one weight, and their scheme or the reason to leave them."""

    modules: list[Any]
    names: list[str]
    plan: Scheme | str


def plan_jobs(model: Any, policy: Policy, is_empty: bool = False) -> list[Job]:
    """``is_empty`` is for a transformers model whose weights are yet to be loaded and tied."""
    layers = _layers(model)
    for module, names in layers.items():
        if isinstance(module, ExpertLinear):  # A rule may name the experts, for both matrices.
            names += [name.rpartition(".")[0] for name in names]
    policy.check_all_match(name for names in layers.values() for name in names)
    output_layer = getattr(model, "get_output_embeddings", lambda: None)()
    needed = needed_in_float(model)
    jobs = []
    tied: dict[Hashable, list[Any]] = defaultdict(list)
    for module, names in layers.items():
        if obstacle := needed.get(module) or obstacle_to(module):
            jobs.append(Job([module], names, obstacle))
        elif not is_empty and module.weight.is_meta:
            jobs.append(Job([module], names, "its weight is on the meta device"))
        else:
            key = f"{names[0]}.weight"
            weight = model.all_tied_weights_keys.get(key, key) if is_empty else id(module.weight)
            tied[weight, is_conv1d(module)].append(module)
    for modules in tied.values():
        names = [name for module in modules for name in layers[module]]
        jobs.append(Job(modules, names, policy.scheme_for(names, output_layer in modules)))
    return jobs


def rows_in_memory(module: nn.Module, weight: torch.Tensor) -> Reader:
    """What a checkpoint's reader would give, for a weight that is here."""
    read = weight.detach().__getitem__
    return functools.partial(module.tall_rows, read) if isinstance(module, ExpertLinear) else read


def quantize_layer(
    job: Job, scheme: Scheme, weight: torch.Tensor, read: Reader | None = None
) -> PackedWeight:
    first = job.modules[0]
    if is_conv1d(first):
        weight, read = (weight if read is None else read(slice(None))).T, None
    shape = matrix_shape(first) if isinstance(first, ExpertLinear) else weight.shape
    try:
        packed = quantize_rows(read or rows_in_memory(first, weight), shape, *scheme.rounding)
    except ValueError as error:
        raise ValueError(f"{job.names[0]}: {error}") from None
    return packed.to(weight.device)


def describe(module: nn.Module, plan: Scheme | str) -> str:
    if isinstance(plan, str):
        return f"left: {plan}"
    groups = "one group a row" if plan.group_size is None else f"groups of {plan.group_size}"
    grid = "symmetric" if plan.symmetric else "with offsets"
    if plan.levels is not None:
        grid = f"{describe_levels(plan.levels)} levels"
    text = f"{plan.bits} bits, {groups}, {grid}"
    return text if isinstance(module, nn.Embedding) else f"{text}, {plan.activations} activations"


def _held_bytes(module: nn.Module, read: Reader | None) -> int:
    if read is not None:
        return _matrices(module)[0].numel() * read(slice(1)).itemsize
    if isinstance(module, PackedLayer):
        return module.packed.weight().nbytes
    return sum(tensor.nbytes for tensor in _matrices(module))


def quantize_layers(
    model: nn.Module,
    policy: Policy,
    reader_of: Callable[[nn.Module], Reader | None] = lambda _module: None,
) -> Report:
    layers = _layers(model)
    jobs = plan_jobs(model, policy)
    for job in jobs:
        in_memory = isinstance(job.plan, Scheme) and reader_of(job.modules[0]) is None
        if in_memory and not checks.all_finite(job.modules[0].weight.detach()):
            raise ValueError(f"the weight of {job.names[0] or 'the model'} holds NaN or infinity")

    reports = {}
    counted = set()
    for job in tqdm(jobs, desc="Quantizing", unit="layer", delay=1, leave=False, disable=None):
        first = job.modules[0]
        described = [(type(module).__name__, describe(module, job.plan)) for module in job.modules]
        read = reader_of(first)
        holder = first.packed if isinstance(first, PackedLayer) else first
        before = after = 0 if holder in counted else _held_bytes(first, read)
        counted.add(holder)
        if isinstance(job.plan, Scheme):
            store = WeightStore(quantize_layer(job, job.plan, first.weight, read))
            after = store.weight().nbytes
            for module in job.modules:
                convert_layer(module, store, job.plan.activations)
        for module, (kind, detail) in zip(job.modules, described, strict=True):
            quantized = isinstance(job.plan, Scheme)
            reports[module] = LayerReport(layers[module][0], kind, quantized, detail, before, after)
            before = after = 0
    return Report(reports[module] for module in layers)
