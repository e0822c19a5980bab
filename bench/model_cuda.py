"""Times generation on a GPU: opkiln by its public names, and other linear layers.

All run the same random 4-bit model, in bfloat16, greedily. tinygemm's and the dense layers stand in
opkiln's own blocks and loop, so only the linear layers differ. The engines take turns, and each
figure is the median round. A batch is timed as `opkiln bench model --batch` times it.
"""

import argparse
import collections
import gc
import itertools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

import opkiln
from opkiln._base.shapes import SHAPES
from opkiln._bench.model_worker import Engine, batch_engine, lone_engine, transformers_engine
from opkiln._models.caches import Pool
from opkiln._models.families import spec_of
from opkiln._models.fused import FusedDecoder
from opkiln._models.launcher import Launcher
from opkiln._models.shapes import named_config, random_model
from opkiln._text.answer import Answer
from opkiln._text.generation import Generation, Request
from opkiln._text.jobs import Scoring
from opkiln._text.model import TextModel
from opkiln._text.penalties import Penalties
from opkiln._text.scheduler import Scheduler

ROUNDS = 3
# Rounding to bfloat16 in other places adds up over the layers.
MOST_DIFFERENCE = 0.2


class Tinygemm(nn.Module):
    def __init__(self, weight: opkiln.PackedWeight) -> None:
        super().__init__()
        rows, self.group_size = weight.out_features, weight.group_size
        scales = weight.scales.transpose(1, 2).reshape(rows, -1)
        steps = weight.dequantize().view(rows, -1, self.group_size) / scales[..., None]
        codes = (steps.round() + 8).to(torch.uint8).view(rows, -1)
        self.codes = torch._convert_weight_to_int4pack(codes[:, 0::2] << 4 | codes[:, 1::2], 8)
        self.scales = (
            torch.stack([scales.T, torch.zeros_like(scales.T)], -1).bfloat16().contiguous()
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.view(-1, x.shape[-1])
        y = torch._weight_int4pack_mm(tokens, self.codes, self.group_size, self.scales)
        return y.view(*x.shape[:-1], -1)


def dense(weight: opkiln.PackedWeight) -> nn.Module:
    layer = nn.Linear(weight.in_features, weight.out_features, bias=False, device="meta")
    layer.weight = nn.Parameter(weight.dequantize().bfloat16(), requires_grad=False)
    return layer


class WithOtherLayers(FusedDecoder):
    """It calls the blocks directly, since a graph holds only declared ops."""

    def __init__(self, model: Any, context: int, make: Callable[[Any], nn.Module]) -> None:
        super().__init__(spec_of(model), context)
        names = ("head", "qkv", "gate_and_up", "output")
        for owner, name in itertools.product([self.transformer, *self.transformer.mixers], names):
            if hasattr(owner, name):
                setattr(owner, name, make(getattr(owner, name).layer.packed.weight()))
        self._launcher = Launcher(lambda *given: lambda: [self.forward(*given)], self.state)


def engine_of(decoder: FusedDecoder, expected: torch.Tensor) -> Engine:
    scheduler = Scheduler(Pool(decoder), 1, decoder.max_tokens)
    scheduler.run([scoring := Scoring(list(range(len(expected))))])
    found = scoring.logits()[-1]
    if not (difference := (found - expected[-1]).norm() / found.norm()) < MOST_DIFFERENCE:
        raise SystemExit(f"the logits differ from opkiln's by {difference:.0%}")

    def generate(prompt: list[int], count: int) -> tuple[list[int], float, float]:
        scheduler.pool.forget()  # Or its cache would grow from round to round.
        done = Generation(prompt)
        request = Request(TextModel("", decoder, None, [], [], Penalties()), count)
        scheduler.run([Answer(request, done)])
        return done.tokens, done.prefill_seconds, done.decode_seconds

    return generate


def open_models(options: argparse.Namespace) -> tuple[Any, opkiln.LanguageModel]:
    config, context = named_config(options.model), max(options.prompts) + options.new_tokens
    model = random_model(config, 4, options.group_size, "float", device="cuda").bfloat16()
    limits = {"max_sequences": max(options.batches, default=1), "cache_dtype": options.cache_dtype}
    return model, opkiln.LanguageModel(model, context=context, **limits)


def make_engines(model: Any, own: opkiln.LanguageModel, peers: list[str]) -> dict[str, Engine]:
    expected = own.logits(range(40))
    engines = {
        "LanguageModel": lone_engine(own),
        "model.generate": transformers_engine(opkiln.fuse_(model)),
    }
    for name in peers:
        engines[name] = engine_of(WithOtherLayers(model, own.context, PEERS[name]), expected)
    return engines


PEERS: dict[str, Callable[[Any], nn.Module]] = {"tinygemm": Tinygemm, "bf16": dense}


def random_prompts(count: int, length: int) -> list[list[int]]:
    return torch.randint(30_000, (count, length)).tolist()


def print_row(name: str, batch: int, length: int, rounds: list[Any]) -> None:
    prefill = batch * statistics.median(length / seconds for _, seconds, _ in rounds)
    decode = batch * statistics.median((len(ids) - 1) / seconds for ids, _, seconds in rounds)
    print(f"| {name} | {batch} | {length} | {prefill:.0f} | {decode:.0f} |", flush=True)


def print_profile(own: opkiln.LanguageModel, batch: int, length: int, steps: int = 16) -> None:
    """Kernels overlap, so each is charged from the end of the one before it to its own end."""
    prompts = random_prompts(batch, length)
    own.generate_batch(prompts, 1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        own.generate_batch(prompts, steps + 4, ignore_stop=True)
    events = [it for it in profile.events() if it.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda it: it.time_range.end)
    ends = [at for at, it in enumerate(events) if "DtoH" in it.name]
    times, calls = collections.Counter[str](), collections.Counter[str]()
    for before, event in itertools.pairwise(events[ends[-2 - steps] : ends[-2] + 1]):
        times[event.name] += (event.time_range.end - before.time_range.end) / steps
        calls[event.name] += 1
    print(f"A decode step of {batch} after {length} tokens: {times.total():.0f} µs")
    for name, time in times.most_common():
        short = name.replace("(anonymous namespace)::", "").replace("opkiln::", "")[:110]
        print(f"{time:8.1f} µs {calls[name] / steps:6.1f} calls  {short}", flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", choices=SHAPES, default="Llama-3.1-8B")
    add("--group-size", type=int, choices=[32, 64, 128, 256], default=128)
    add("--prompts", nargs="+", type=int, default=[512, 4096], help="lengths")
    add("--new-tokens", type=int, default=64)
    add("--batches", nargs="*", type=int, default=[8, 32, 64], help="with the first length")
    add("--cache-dtype", choices=["float16", "int8"], default="float16")
    add("--peers", nargs="*", choices=PEERS, help="by default all, or none for a mixture")
    add("--transformers", action="store_true", help="then time its own model, all in bfloat16")
    add("--profile", action="store_true", help="also give a decode step's time by kernel")
    options = parser.parse_args()
    is_mixture = "num_experts_per_tok" in SHAPES[options.model]
    if is_mixture and options.peers:
        parser.error("--peers: their layers can't stand in for experts")
    if options.peers is None:
        options.peers = [] if is_mixture else list(PEERS)
    return options


def measure(options: argparse.Namespace, model: Any, own: opkiln.LanguageModel) -> None:
    engines, first = make_engines(model, own, options.peers), options.prompts[0]
    card = torch.cuda.get_device_name()
    print(f"{card}, {options.model}, groups of {options.group_size}, tokens/s")
    print(f"| Engine | Sequences | Prompt | Prefill | Decode |\n{'|---' * 5}|")
    for length in options.prompts:
        runs: dict[str, list[Any]] = {name: [] for name in engines}
        for _, name in itertools.product(range(ROUNDS), engines):
            runs[name].append(engines[name](random_prompts(1, length)[0], options.new_tokens))
        for name, rounds in runs.items():
            print_row(name, 1, length, rounds)
    for batch in options.batches:
        generate = batch_engine(own)
        rounds = [generate(random_prompts(batch, first), options.new_tokens) for _ in range(ROUNDS)]
        print_row("LanguageModel", batch, first, rounds)
    for batch in [1, *options.batches] if options.profile else ():
        print_profile(own, batch, first)


def measure_transformers(options: argparse.Namespace) -> None:
    """On new random weights. Those may need the memory of the 4-bit model."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # It plans each new length, which is slow.
    gc.collect()
    torch.cuda.empty_cache()
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(named_config(options.model), dtype=torch.bfloat16)
    generate, length = transformers_engine(model.eval()), options.prompts[0]
    # Its steps are all alike, and slow.
    count = min(options.new_tokens, 16)
    generate(random_prompts(1, length)[0], count)
    rounds = [generate(random_prompts(1, length)[0], count) for _ in range(ROUNDS)]
    print_row("transformers, bf16", 1, length, rounds)


if __name__ == "__main__":
    torch.manual_seed(0)
    measure(given := parse_options(), *open_models(given))
    if given.transformers:
        measure_transformers(given)
