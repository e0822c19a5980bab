"""Times aqlm_linear on the CPU, beside AQLM's numba kernel and a dense fp32 product.

The contenders take turns, on the same threads, and each rotates through enough weights to leave
the caches. AQLM gets its codes in the order that it likes, and has a kernel only for 8-bit codes.
That kernel's threads add to the same outputs without a lock, which costs it time and accuracy, so
it is also timed on one thread, and its error is shown rather than checked.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial

import numba
import scipy.linalg  # noqa: F401 (loads the BLAS that main() limits)
import torch
import torch.nn.functional as F
from aqlm.inference_kernels.numba_kernel import numba_gemm_lut
from aqlm_weights import Scheme, copies, dense_weight, random_weight, relative_error
from threadpoolctl import ThreadpoolController

import opkiln

Product = Callable[[torch.Tensor], torch.Tensor]
COLUMNS = ("opkiln", "numba", "numba, 1 thread", "dense")
TURN_SECONDS = 0.08


def run_numba(threads: int, weight: list[torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    return numba_gemm_lut(x, *weight, None)


def contenders(scheme: Scheme, size: int, dtype: torch.dtype) -> dict[str, list[Product]]:
    """Products that all give the same result, each from memory of its own."""
    weight = random_weight(scheme, size, size, dtype)
    found = {
        "dense": [partial(F.linear, weight=w) for (w,) in copies([dense_weight(*weight)])],
        "opkiln": [lambda x, w=w: opkiln.aqlm_linear(x, *w) for w in copies(weight)],
    }
    if scheme.bits == 8:
        theirs = [weight[0].transpose(0, 1).contiguous(), weight[1].float(), weight[2].float()]
        weights = copies(theirs)
        found["numba"] = [partial(run_numba, torch.get_num_threads(), w) for w in weights]
        found["numba, 1 thread"] = [partial(run_numba, 1, w) for w in weights]
    return found


def median_seconds(
    products: dict[str, list[Product]], x: torch.Tensor, turns: int
) -> dict[str, float]:
    rotations = {name: itertools.cycle(calls) for name, calls in products.items()}
    times: dict[str, list[float]] = {name: [] for name in products}
    for _, name in itertools.product(range(turns), products):
        time.sleep(0.02)  # Lets the last contender's threads stop spinning.
        end = time.perf_counter() + TURN_SECONDS
        while (start := time.perf_counter()) < end:
            next(rotations[name])(x)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seen) for name, seen in times.items()}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemes", nargs="+", default=["2x8g8", "1x16g8"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 64])
    parser.add_argument("--size", type=int, default=4096, help="N and K")
    parser.add_argument("--codebooks", choices=["float32", "float16"], default="float32")
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    torch.manual_seed(0)
    # Starting numba's threads resets the OpenMP setting that PyTorch shares.
    threads = torch.get_num_threads()
    numba.set_num_threads(1)
    torch.set_num_threads(threads)
    # numba makes its tables with SciPy's BLAS, whose own threads would fight numba's.
    ThreadpoolController().select(internal_api="openblas").limit(limits=1)

    print(f"N = K = {options.size}, {torch.get_num_threads()} threads, milliseconds")
    print(f"| Scheme | M | {' | '.join(COLUMNS)} | Our error | numba's |\n{'|---' * 8}|")
    for name in options.schemes:
        products = contenders(Scheme.parse(name), options.size, getattr(torch, options.codebooks))
        for tokens in options.tokens:
            x = torch.randn(tokens, options.size)
            results = {who: calls[-1](x) for who, calls in products.items()}
            errors = {who: relative_error(y, results["dense"]) for who, y in results.items()}
            if not errors["opkiln"] < 1e-5:
                raise SystemExit(f"{name}: the results disagree: {errors}")
            seconds = median_seconds(products, x, options.turns)
            cells = [f"{seconds[who] * 1e3:.3g}" if who in seconds else "none" for who in COLUMNS]
            cells += [f"{errors[who]:.0e}" if who in errors else "none" for who in COLUMNS[:2]]
            print(f"| {name} | {tokens} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
