"""Times generation on a GPU at batch 1: opkiln by its public names, and other linear layers.

All run the same random 4-bit model, in bfloat16, greedily. tinygemm's and the dense layers stand in
opkiln's own blocks and loop, with one CUDA graph and one synchronization for each token, so only
the linear layers differ. The engines take turns, and each figure is the median round.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

import opkiln
from opkiln._base.shapes import SHAPES
from opkiln._bench.model_worker import Engine, transformers_engine
from opkiln._graph.executor import as_cuda_graph
from opkiln._models.caches import Pool
from opkiln._models.decoder import Cache
from opkiln._models.families import spec_of
from opkiln._models.fused import FusedDecoder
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

    def _run(self, tokens: Sequence[int], position: int, rows: list[int], cache: Cache) -> Any:
        def step(ids: torch.Tensor) -> list[torch.Tensor]:
            return [self.forward(*ids.split([len(tokens), 1, len(rows) or 1]), *cache.tensors)]

        ids = torch.tensor([*tokens, position, *(rows or [0])])
        if len(tokens) > 1:
            return step(ids.cuda())[0][: len(rows)]
        self._one_token.copy_(ids, non_blocking=True)
        cache.prepared = cache.prepared or as_cuda_graph(lambda: step(self._one_token), self.device)
        return cache.prepared()[0].clone()


def engine_of(decoder: FusedDecoder, expected: torch.Tensor) -> Engine:
    scheduler = Scheduler(Pool(decoder), 1, decoder.max_tokens)
    scheduler.run([scoring := Scoring(list(range(len(expected))))])
    found = scoring.logits()[-1]
    if not (difference := (found - expected[-1]).norm() / found.norm()) < MOST_DIFFERENCE:
        raise SystemExit(f"the logits differ from opkiln's by {difference:.0%}")

    def generate(prompt: list[int], count: int) -> tuple[list[int], float, float]:
        done = Generation(prompt)
        request = Request(TextModel("", decoder, None, [], [], Penalties()), count)
        scheduler.run([Answer(request, done)])
        return done.tokens, done.prefill_seconds, done.decode_seconds

    return generate


def make_engines(options: argparse.Namespace) -> dict[str, Engine]:
    config, context = named_config(options.model), max(options.prompts) + options.new_tokens
    model = random_model(config, 4, options.group_size, "float", device="cuda").bfloat16()
    own = opkiln.LanguageModel(model, context=context)
    expected = own.logits(range(40))

    def generate(prompt: list[int], count: int) -> tuple[list[int], float, float]:
        done = own.generate(prompt, count, ignore_stop=True)
        return done.tokens, done.prefill_seconds, done.decode_seconds

    engines = {
        "LanguageModel": generate,
        "model.generate": transformers_engine(opkiln.fuse_(model)),
    }
    for name in options.peers:
        engines[name] = engine_of(WithOtherLayers(model, context, PEERS[name]), expected)
    return engines


PEERS: dict[str, Callable[[Any], nn.Module]] = {"tinygemm": Tinygemm, "bf16": dense}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="Llama-3.1-8B")
    parser.add_argument("--group-size", type=int, choices=[32, 64, 128, 256], default=128)
    parser.add_argument("--prompts", nargs="+", type=int, default=[512, 4096], help="lengths")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    options = parser.parse_args()
    torch.manual_seed(0)
    engines = make_engines(options)

    print(
        f"{torch.cuda.get_device_name()}, {options.model}, groups of {options.group_size}, tokens/s"
    )
    print(f"| Engine | Prompt | Prefill | Decode |\n{'|---' * 4}|")
    for length in options.prompts:
        runs: dict[str, list[Any]] = {name: [] for name in engines}
        for _, name in itertools.product(range(ROUNDS), engines):
            # A new prompt each time, so that none of it is cached.
            prompt = torch.randint(30_000, (length,)).tolist()
            runs[name].append(engines[name](prompt, options.new_tokens))
        for name, rounds in runs.items():
            prefill = statistics.median(length / seconds for _, seconds, _ in rounds)
            decode = statistics.median((len(ids) - 1) / seconds for ids, _, seconds in rounds)
            print(f"| {name} | {length} | {prefill:.0f} | {decode:.0f} |")


if __name__ == "__main__":
    main()
