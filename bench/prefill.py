"""Times a prompt's linear layer against PyTorch's dense one, at the same vector width.

With AMX the peer is dense bfloat16, and the activations are bfloat16. Otherwise it is float32, the
faster of MKL and oneDNN with a packed weight. OPKILN_ISA limits both sides.
"""

import argparse
import functools
import os

# They are read when the libraries load.
_PEERS_LIMITS = {"avx2": "AVX2", "avxvnni": "AVX2", "avx512": "AVX512", "avx512vnni": "AVX512"}
if limit := _PEERS_LIMITS.get(os.environ.get("OPKILN_ISA", "")):
    os.environ["MKL_ENABLE_INSTRUCTIONS"] = limit
    os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2" if limit == "AVX2" else "AVX512_CORE"

import torch  # noqa: E402

import opkiln  # noqa: E402
from opkiln._bench.method import each_of, median_seconds  # noqa: E402
from opkiln._ops import native  # noqa: E402

SCHEMES = [(4, "int8"), (8, "int8"), (4, "float")]
AMX_SHAPES = [(tokens, 4096, 4096) for tokens in (8, 16, 32, 64, 256, 1024)]
SHAPES = [(512, 4096, 4096), (1500, 384, 1536)]
MOST_ERROR = 0.02


def dense_products(x: torch.Tensor, w: torch.Tensor) -> list[functools.partial[torch.Tensor]]:
    products = [functools.partial(torch.nn.functional.linear, x, w)]
    if x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(w, len(x))
        product = torch.ops.mkldnn._linear_pointwise
        products.append(functools.partial(product, x, packed, None, "none", [], ""))
    return products


def row(tokens: int, inputs: int, outputs: int, dtype: torch.dtype, rounds: int) -> str:
    x, w = torch.randn(tokens, inputs).to(dtype), torch.randn(outputs, inputs) / 50
    products = []
    for bits, activations in SCHEMES:
        weight = opkiln.quantize_weight(w, bits, 32)
        products.append(functools.partial(opkiln.linear, x, weight, None, activations))
        exact = x.float() @ weight.dequantize().T
        if not (error := (products[-1]() - exact).norm() / exact.norm()) < MOST_ERROR:
            raise SystemExit(f"{bits} bits, {activations}: the error is {error}")
    products += dense_products(x, w.to(dtype))
    # Waking many threads takes as long as several short calls.
    calls = torch.get_num_threads()
    passes = [each_of([it] * calls, lambda product: product()) for it in products]
    seconds = median_seconds(passes, rounds)
    dense = min(seconds[len(SCHEMES) :])
    speeds = " | ".join(f"{dense / own:.2f}" for own in seconds[: len(SCHEMES)])
    return f"| {tokens} by {inputs} to {outputs} | {dense * 1e3:.2f} | {speeds} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    has_amx = native.active_isa() == "amx"
    dtype = torch.bfloat16 if has_amx else torch.float32
    print(f"{native.active_isa()}, {options.threads} threads: speed over dense {dtype}")
    names = " | ".join(f"{bits} bits, {activations}" for bits, activations in SCHEMES)
    print(f"| Shape | Dense, ms | {names} |\n|---{'|--:' * (len(SCHEMES) + 1)}|")
    with torch.inference_mode():
        for shape in AMX_SHAPES if has_amx else SHAPES:
            print(row(*shape, dtype, options.rounds))


if __name__ == "__main__":
    main()
