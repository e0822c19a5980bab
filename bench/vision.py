"""Times the detection ops and erfinv beside their peers, and checks their results.

python bench/vision.py [--device cuda] [--channels-last] [--dtype float16] [op ...]
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator

import torch
import torchvision

import opkiln

Call = Callable[[], torch.Tensor]
# A name, our call, the peer's, and optionally one that only moves the result's bytes.
Case = tuple[str, list[Call]]

ROI_OPS = ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
CALLS_IN_GRAPH = 10


def random_boxes(count: int) -> torch.Tensor:
    """Sides of 4 to 204, wholly inside an image of 800 pixels."""
    corner = torch.rand(count, 2) * 590
    return torch.cat([corner, corner + torch.rand(count, 2) * 200 + 4], 1)


def roi_cases(name: str, options: argparse.Namespace) -> Iterator[Case]:
    layout = torch.channels_last if options.channels_last else torch.contiguous_format
    x = torch.randn(2, 490 if name.startswith("ps_") else 256, 200, 200, device=options.device)
    x = x.to(options.dtype, memory_format=layout)
    rois = torch.cat([torch.randint(2, (options.rois, 1)), random_boxes(options.rois)], 1).to(x)
    arguments = (rois, 7, 0.25, 2) if name.endswith("align") else (rois, 7, 0.25)
    functions = [getattr(package, name) for package in (opkiln.vision, torchvision.ops)]
    yield f"{name} forward", [lambda f=f: f(x, *arguments) for f in functions]

    leaf = x.detach().requires_grad_()
    outputs = [function(leaf, *arguments) for function in functions]
    grad = torch.randn_like(outputs[0])
    calls = [lambda y=y: torch.autograd.grad(y, leaf, grad, retain_graph=True)[0] for y in outputs]
    yield f"{name} backward", [*calls, lambda: torch.zeros_like(x)]


def nms_cases(options: argparse.Namespace) -> Iterator[Case]:
    packages = (opkiln.vision, torchvision.ops)
    for count in (1000, 10_000, 100_000) if options.device == "cuda" else (1000, 10_000):
        inputs = random_boxes(count).to(options.device), torch.randperm(count).to(options.device)
        inputs = inputs[0], inputs[1] / count
        yield f"nms {count}", [lambda p=p, it=inputs: p.nms(*it, 0.5) for p in packages]
        if count == 10_000:
            inputs = *inputs, torch.randint(80, (count,), device=options.device)
            calls = [lambda p=p, it=inputs: p.batched_nms(*it, 0.5) for p in packages]
            yield f"batched_nms {count}, 80 classes", calls


def both_ways(
    name: str,
    functions: list[Callable[..., torch.Tensor]],
    inputs: list[torch.Tensor],
    options: argparse.Namespace,
) -> Iterator[Case]:
    """Backward computes every input's gradient. The first is the one that is compared."""
    inputs = [it.to(options.device, options.dtype) for it in inputs]
    yield f"{name} forward", [lambda f=f: f(*inputs) for f in functions]
    leaves = [it.detach().requires_grad_() for it in inputs]
    outputs = [function(*leaves) for function in functions]
    grad = torch.randn_like(outputs[0])
    calls = [lambda y=y: torch.autograd.grad(y, leaves, grad, True)[0] for y in outputs]
    yield f"{name} backward", calls


def deform_conv_cases(options: argparse.Namespace) -> Iterator[Case]:
    functions = [
        lambda x, offset, weight, mask, p=p: p.deform_conv2d(
            x, offset, weight, padding=1, mask=mask
        )
        for p in (opkiln.vision, torchvision.ops)
    ]
    for channels, side in [(64, 128), (256, 50), (512, 25)]:
        shapes = (1, channels, side, side), (1, 18, side, side), (channels, channels, 3, 3)
        inputs = [*map(torch.randn, shapes), torch.rand(1, 9, side, side)]
        name = f"deform_conv2d {channels} x {side} x {side}"
        yield from both_ways(name, functions, inputs, options)


def deform_attention_cases(options: argparse.Namespace) -> Iterator[Case]:
    from transformers.models.mask2former.modeling_mask2former import (
        multi_scale_deformable_attention,
    )

    shapes = [(60, 80), (30, 40), (15, 20), (8, 10)]
    pixels = sum(height * width for height, width in shapes)
    functions = [
        lambda value, *points, f=f: f(value, shapes, *points)
        for f in (opkiln.vision.ms_deform_attn, multi_scale_deformable_attention)
    ]
    for queries in (pixels, 300):
        weights = torch.rand(1, queries, 8, 4, 4)
        inputs = [torch.randn(1, pixels, 8, 32), torch.rand(*weights.shape, 2), weights]
        name = f"ms_deform_attn {queries} queries"
        yield from both_ways(name, functions, inputs, options)


def erfinv_cases(options: argparse.Namespace) -> Iterator[Case]:
    # On a CPU, the smaller result reuses memory and the larger one needs new pages.
    for count in (200_000_000,) if options.device == "cuda" else (1_000_000, 20_000_000):
        x = torch.empty(count, device=options.device).uniform_(-1, 1).to(options.dtype)
        yield f"erfinv {count:.0e}", [lambda x=x: opkiln.erfinv(x), x.erfinv, x.neg]


def make_timer(call: Call, device: str, graphed: bool) -> Callable[[], float]:
    """The timer returns the seconds that one call takes."""
    repeats = CALLS_IN_GRAPH if graphed else 1
    run: Callable[[], object] = call
    call()
    if graphed:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
            for _ in range(repeats):
                call()
        run = graph.replay

    def timer() -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        run()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / repeats

    return timer


def make_queued_timer(call: Call) -> Callable[[], float]:
    """As a graph would, it leaves out the host: the calls queue up behind a kernel that idles."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def timer() -> float:
        torch.cuda._sleep(20_000_000)
        start.record()
        for _ in range(CALLS_IN_GRAPH):
            call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / CALLS_IN_GRAPH

    return timer


def report(name: str, calls: list[Call], options: argparse.Namespace) -> None:
    ours, theirs = (call().double().nan_to_num(0, 0, 0) for call in calls[:2])
    error = float((ours - theirs).norm() / theirs.norm()) if ours.shape == theirs.shape else 1.0
    del ours, theirs
    # A graph can't hold a call that waits for the GPU, as nms and torchvision's ps_roi_align do.
    waits = "nms" in name or name.startswith("ps_roi_align forward")
    graphed = options.device == "cuda" and not (waits or options.eager)
    if graphed and name.startswith("deform_conv2d"):
        timers = list(map(make_queued_timer, calls))
    else:
        timers = [make_timer(call, options.device, graphed) for call in calls]
    rounds = [[timer() for timer in timers] for _ in range(options.rounds)]
    times = [1e3 * statistics.median(column) for column in zip(*rounds, strict=True)]
    floor = f"{times[2]:.3f}" if len(times) > 2 else ""
    speedup = times[1] / times[0]
    print(f"| {name} | {times[0]:.3f} | {times[1]:.3f} | {speedup:.1f}x | {floor} | {error:.0e} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ops", nargs="*", help="by default, all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name), default="float32")
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--eager", action="store_true", help="on CUDA, count the host's time too")
    parser.add_argument("--rois", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    others = {"nms": nms_cases, "erfinv": erfinv_cases}
    others |= {"deform_conv2d": deform_conv_cases, "ms_deform_attn": deform_attention_cases}
    if unknown := set(options.ops) - {*ROI_OPS, *others}:
        parser.error(f"no benchmark for {', '.join(sorted(unknown))}")
    torch.set_num_threads(options.threads)
    machine = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{machine}, torch {torch.__version__}, torchvision {torchvision.__version__}")
    print("| | opkiln, ms | peer, ms | speedup | zeros or neg, ms | relative difference |")
    print("|---|---|---|---|---|---|")
    for op in options.ops or [*ROI_OPS, *others]:
        torch.manual_seed(0)
        if options.device == "cuda":
            # The default stream can't be captured, but torchvision's deform_conv2d always uses it.
            stream = torch.cuda.default_stream() if op == "deform_conv2d" else torch.cuda.Stream()
            torch.cuda.set_stream(stream)
        for name, calls in others[op](options) if op in others else roi_cases(op, options):
            report(name, calls, options)


if __name__ == "__main__":
    main()
