"""With calibration data, export gives XNNPACK its convolutions in int8."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opkiln
from support import needs_executorch, operators_in, relative_error

pytestmark = needs_executorch


class Hybrid(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU())
        self.block = nn.Conv2d(64, 64, 3, padding=1)
        self.along_time = nn.Conv1d(64, 8, 3)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, *inputs):
        x = self.stem(*inputs)
        x = self.along_time((x + self.block(x)).relu().flatten(2))
        return x * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-6), self.calls.add_(1) * 2


def test_convolutions_are_quantized_and_the_module_is_left(tmp_path):
    model, path = Hybrid().eval(), tmp_path / "model.pte"
    before = {name: value.clone() for name, value in model.state_dict().items()}
    x, *batches = torch.randn(9, 2, 3, 6, 6)
    shapes = (({0: torch.export.Dim("batch", max=4)},),)
    opkiln.export(model, x, path, shapes, calibration=batches)
    assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert path.stat().st_size < model.block.weight.nbytes / 2
    assert "opkiln::_rms_norm" in operators_in(path)
    y, calls = opkiln.load_program(path)(x)
    assert calls == 2
    assert 1e-4 < relative_error(y, model(x)[0]) < 0.05


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"calibration": []}, "at least one input"),
        ({"calibration": torch.full((2, 4), torch.nan)}, "must be finite"),
        ({"calibration": torch.ones(2, 4), "partitioners": []}, "is for XNNPACK"),
        ({"calibration": torch.ones(2, 4)}, "no conv1d or conv2d"),
    ],
)
def test_what_is_refused(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        opkiln.export(nn.Linear(4, 4), torch.ones(2, 4), tmp_path / "model.pte", **settings)
