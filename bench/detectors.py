"""Times torchvision's detectors from a .pte beside eager PyTorch, and compares their results.

python bench/detectors.py FOLDER [--export-only] [--threads N] [name ...]

The weights are seeded and random, since torchvision's own need a download. The programs are kept in
FOLDER, because each takes one to three minutes to export.
"""

import argparse
import statistics
import time
from pathlib import Path

import torch
import torchvision

import opkiln
from opkiln._executorch.threads import set_executorch_threads

NAMES = [
    "fasterrcnn_mobilenet_v3_large_320_fpn",
    "ssdlite320_mobilenet_v3_large",
    "retinanet_resnet50_fpn",
    "maskrcnn_resnet50_fpn",
]


def random_picture() -> torch.Tensor:
    """480 x 640, with shapes of several sizes."""
    layers = [torch.rand(1, 3, 3 * scale, 4 * scale) for scale in (2, 8, 40)]
    return (
        sum(torch.nn.functional.interpolate(it, (480, 640), mode="bicubic") for it in layers)[0] / 3
    )


def build(name: str) -> torch.nn.Module:
    torch.manual_seed(0)
    size = {} if "320" in name else {"min_size": 480}
    model = torchvision.models.get_model(name, weights=None, weights_backbone=None, **size).eval()
    # Without statistics for its norms, a random network gives every box one score.
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.train().momentum = 1.0
    pictures = torch.stack([random_picture(), random_picture()])
    features = model.backbone(torch.nn.functional.interpolate(pictures * 4 - 2, (320, 320)))
    if name.startswith("ssd"):
        model.head(list(features.values()))
    # A new classifier is unsure of everything, so no score would pass the threshold.
    if name.startswith("retinanet"):
        model.head.classification_head.cls_logits.weight *= 10
    elif "rcnn" in name:
        model.roi_heads.box_predictor.cls_score.weight *= 10
    return model.eval()


def matched(ours: list[torch.Tensor], theirs: dict[str, torch.Tensor]) -> str:
    """How many of eager's boxes the program also found, and the worst difference among those."""
    found = dict(zip(theirs, ours, strict=True))
    distance = (theirs["boxes"][:, None] - found["boxes"]).abs().amax(-1)
    distance[theirs["labels"][:, None] != found["labels"]] = torch.inf
    nearest, partner = distance.min(1)
    same = nearest < 0.5
    errors = (
        f"{name} {float((found[name][partner] - theirs[name])[same].abs().max()):.0e}"
        for name in theirs.keys() - {"labels"}
    )
    return f"{int(same.sum())} of {len(same)}; {', '.join(sorted(errors))}"


def report(name: str, path: Path, rounds: int) -> None:
    model = torch.load(path.with_suffix(".pt"), weights_only=False)
    program, picture = opkiln.load_program(path), random_picture()
    calls = [lambda: program(picture), lambda: model([picture])[0]]
    agreement = matched(*(call() for call in calls))
    times: list[list[float]] = [[], []]
    # On one thread, the process's own time leaves out what other jobs take.
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    for _ in range(rounds):
        for call, taken in zip(calls, times, strict=True):
            start = clock()
            call()
            taken.append(1e3 * (clock() - start))
    ours, eager = map(statistics.median, times)
    print(f"| {name} | {ours:.0f} | {eager:.0f} | {eager / ours:.2f}x | {agreement} |", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--export-only", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_intermixed_args()
    torch.set_num_threads(options.threads)
    set_executorch_threads(options.threads)
    options.folder.mkdir(parents=True, exist_ok=True)
    print("| | .pte, ms | eager, ms | speedup | boxes in common, and their worst differences |")
    print("|---|---|---|---|---|")
    for name in options.names:
        path = options.folder / f"{name}.pte"
        if not path.exists():
            model = build(name)
            torch.save(model, path.with_suffix(".pt"))
            opkiln.export(model, ([random_picture()],), path, check=False)
        if not options.export_only:
            torch.manual_seed(1)
            report(name, path, options.rounds)


if __name__ == "__main__":
    main()
