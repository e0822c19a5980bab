"""Times generation on a GPU at batch 1, with opkiln's linear layers, tinygemm's and dense ones.

All three run the same random 4-bit model, in bfloat16, in the loop of `opkiln generate`: greedy,
with one CUDA graph and one synchronization for each token, and with opkiln's norm, SwiGLU and
attention. Only the linear layers differ. They take turns, and each figure is the median round.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable

import torch
from torch import nn

import opkiln
from opkiln._base.shapes import SHAPES
from opkiln._models.build import build_decoder
from opkiln._models.decoder import Decoder
from opkiln._models.shapes import named_config, random_model
from opkiln._text.generation import Generation, generate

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


REPLACEMENTS: dict[str, Callable[[opkiln.PackedWeight], nn.Module] | None] = {
    "opkiln": None,
    "tinygemm": Tinygemm,
    "bf16": dense,
}


def make_decoders(options: argparse.Namespace) -> dict[str, Decoder]:
    config = named_config(options.model)
    model = random_model(config, 4, options.group_size, "float", device="cuda").bfloat16()
    decoders = {}
    for engine in options.engines:
        decoder = decoders[engine] = build_decoder(model, max(options.prompts) + options.new_tokens)
        replace = REPLACEMENTS[engine]
        for name, layer in list(decoder.named_modules()):
            if replace is not None and isinstance(layer, opkiln.QuantizedLinear):
                decoder.set_submodule(name, replace(layer.weight))
    return decoders


def check_agreement(decoders: dict[str, Decoder]) -> None:
    logits = {}
    for engine, decoder in decoders.items():
        decoder.step(list(range(40)), 0)
        logits[engine] = decoder.step([7], 40)
    first = next(iter(logits.values()))
    differences = {name: float((it - first).norm() / first.norm()) for name, it in logits.items()}
    if not all(difference < MOST_DIFFERENCE for difference in differences.values()):
        raise SystemExit(f"the logits disagree: {differences}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="Llama-3.1-8B")
    parser.add_argument("--group-size", type=int, choices=[32, 64, 128, 256], default=128)
    parser.add_argument("--prompts", nargs="+", type=int, default=[512, 4096], help="lengths")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--engines", nargs="+", choices=REPLACEMENTS, default=list(REPLACEMENTS))
    options = parser.parse_args()
    torch.manual_seed(0)
    decoders = make_decoders(options)
    check_agreement(decoders)

    print(
        f"{torch.cuda.get_device_name()}, {options.model}, groups of {options.group_size}, tokens/s"
    )
    print(f"| Linear layers | Prompt | Prefill | Decode |\n{'|---' * 4}|")
    for length in options.prompts:
        prompt = torch.randint(1000, (length,)).tolist()
        runs: dict[str, list[Generation]] = {engine: [] for engine in decoders}
        for _, engine in itertools.product(range(ROUNDS), decoders):
            runs[engine].append(generate(decoders[engine], prompt, options.new_tokens))
        for engine, rounds in runs.items():
            prefill = statistics.median(length / run.prefill_seconds for run in rounds)
            decode = statistics.median(run.decode_rate for run in rounds)
            print(f"| {engine} | {length} | {prefill:.0f} | {decode:.0f} |")


if __name__ == "__main__":
    main()
