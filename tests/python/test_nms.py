import math
import random

import pytest
import torch
from torchvision import ops as torchvision_ops

from opkiln import vision
from support import needs_cuda


def random_boxes(count, extent=300, dtype=torch.float32):
    corner = torch.rand(count, 2, dtype=dtype) * extent
    return torch.cat([corner, corner + torch.rand(count, 2, dtype=dtype) * 100 + 1], 1)


def random_case(seed, dtype=torch.float32):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    count = choose.choice([1, 2, 15, 16, 17, 33, 255, 513, 1024, 1025, 2500])
    boxes = random_boxes(count, choose.choice([20, 300, 3000]), dtype)
    scores = torch.randn(count, dtype=dtype)
    if seed % 2:  # Ties, both in the scores and between an overlap and the threshold.
        boxes, scores = (boxes / 20).round(), scores.round()
    if seed % 3 == 0:
        for value in (math.nan, math.inf, -math.inf, 1e30, -5.0):
            boxes[torch.rand(count, 4) < 0.01] = value
            scores[torch.rand(count) < 0.02] = value
    return boxes, scores, choose.choice([-0.1, 0.0, 0.1, 0.2, 0.3, 0.5, 0.5, 0.7, 1.0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_matches_torchvision(dtype, device):
    for seed in range(120):
        boxes, scores, threshold = random_case(seed, dtype)
        actual = vision.nms(boxes.to(device), scores.to(device), threshold)
        assert torch.equal(actual.cpu(), torchvision_ops.nms(boxes, scores, threshold)), seed


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8, torch.float32])
def test_batched_is_nms_of_each_category(dtype, device):
    for seed in range(20):
        boxes, scores, threshold = random_case(seed)
        idxs = torch.randint([1, 3, 80][seed % 3], scores.shape).to(dtype)
        kept = torch.zeros(len(scores), dtype=torch.bool)
        for category in idxs.unique():
            (rows,) = torch.where(idxs == category)
            kept[rows[torchvision_ops.nms(boxes[rows], scores[rows], threshold)]] = True
        order = scores.argsort(descending=True, stable=True)
        actual = vision.batched_nms(boxes.to(device), scores.to(device), idxs.to(device), threshold)
        assert torch.equal(actual.cpu(), order[kept[order]]), seed


@pytest.mark.parametrize("count", [500, 3000])
def test_batched_matches_torchvision(count, device):
    inputs = random_boxes(count), torch.randperm(count).float(), torch.randint(5, (count,))
    inputs = [tensor.to(device) for tensor in inputs]
    assert torch.equal(vision.batched_nms(*inputs, 0.5), torchvision_ops.batched_nms(*inputs, 0.5))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_overlaps_are_float32(dtype, device):
    boxes, scores = (random_boxes(700) * 8).to(dtype), torch.rand(700).to(dtype)
    actual = vision.nms(boxes.to(device).T.contiguous().T, scores.to(device), 0.4)
    assert torch.equal(actual.cpu(), torchvision_ops.nms(boxes.float(), scores.float(), 0.4))


@pytest.mark.parametrize(
    ("scores", "kept"),
    [([1, 1, 1], 0), ([0.9, math.nan], 1), ([-0.0, 0.0], 0), ([math.inf, -math.nan, math.nan], 1)],
)
def test_which_of_equal_boxes_wins(scores, kept, device):
    boxes = torch.tensor([[0.0, 0, 2, 2]], device=device).expand(len(scores), 4)
    assert vision.nms(boxes, torch.tensor(scores).to(boxes), 0.5).tolist() == [kept]


def test_a_chain_in_which_each_box_frees_the_next_but_one(device):
    left = torch.arange(3000.0, device=device)
    boxes = torch.stack([left, 0 * left, left + 4, 0 * left + 1], 1)
    assert vision.nms(boxes, -left, 0.5).tolist() == list(range(0, 3000, 2))


def test_no_boxes(device):
    boxes, scores = torch.zeros(0, 4, device=device), torch.zeros(0, device=device)
    batched = [vision.batched_nms(empty, scores, scores, 0.5) for empty in (boxes, scores)]
    for keep in (vision.nms(boxes, scores, 0.5), *batched):
        assert (keep.shape, keep.dtype, keep.device) == ((0,), torch.int64, boxes.device)
    assert [it.tolist() for it in vision.nms_padded(boxes, scores, 0.5)] == [[], 0]


def test_padded(device):
    boxes, scores = random_boxes(1500).to(device), torch.rand(1500, device=device)
    for idxs in (None, torch.randint(3, (1500,), device=device)):
        expected = torch.ops.opkiln.nms(boxes, scores, 0.3, idxs).tolist()
        keep, count = vision.nms_padded(boxes, scores, 0.3, idxs)
        assert count.item() == len(expected)
        assert keep.tolist() == expected + [-1] * (1500 - len(expected))


def test_inputs_may_need_gradients(device):
    boxes = random_boxes(9).to(device).requires_grad_()
    keep = vision.nms(boxes, boxes[:, 0], 0.5)
    assert torch.equal(keep, vision.nms(boxes.detach(), boxes[:, 0].detach(), 0.5))


@pytest.mark.parametrize(
    ("boxes", "scores", "message"),
    [
        (torch.ones(3, 5), torch.ones(3), r"boxes must have shape \[N, 4\]"),
        (torch.ones(3, 4), torch.ones(2), r"scores must have shape \[N\] where N is 3"),
        (torch.ones(3, 4, dtype=torch.int64), torch.ones(3), "boxes must be float32 or"),
        (torch.ones(1).expand(2**24 + 1, 4), torch.ones(1).expand(2**24 + 1), r"at most 2\^24"),
    ],
)
def test_bad_arguments(boxes, scores, message):
    with pytest.raises(RuntimeError, match=message):
        vision.nms(boxes, scores, 0.5)


@needs_cuda
class TestOnCuda:
    def test_padded_replays_in_a_graph(self):
        boxes, scores = random_boxes(6000).cuda(), torch.rand(6000).cuda()
        vision.nms_padded(boxes, scores, 0.5)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            keep, count = vision.nms_padded(boxes, scores, 0.5)
            with pytest.raises(RuntimeError, match="use nms_padded"):
                vision.nms(boxes, scores, 0.5)
        for extent in (20, 3000):
            boxes.copy_(random_boxes(6000, extent))
            graph.replay()
            assert torch.equal(keep[:count], torchvision_ops.nms(boxes, scores, 0.5))

    def test_memory_is_linear(self):
        boxes, scores = random_boxes(200_000, 800).cuda(), torch.rand(200_000).cuda()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        keep = vision.nms(boxes, scores, 0.5)
        assert torch.cuda.max_memory_allocated() - before < 128 * len(boxes)
        assert torch.equal(keep.cpu(), vision.nms(boxes.cpu(), scores.cpu(), 0.5))
