import pytest
import torch

import opkiln  # noqa: F401
from opkiln._ops import native, registry
from support import BUILD, needs_cuda


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


_ERFINV = registry.find("opkiln::erfinv")  # It has a kernel for every level.


@pytest.fixture(params=sorted(_ERFINV.cpu_kernels + _ERFINV.absent_cpu_kernels))
def isa(request):
    """Each instruction set that the build has, as the limit of this thread's calls."""
    if request.param not in _ERFINV.cpu_kernels:
        pytest.skip(f"this processor lacks {request.param}")
    with native.limited_to(request.param):
        yield request.param


@pytest.fixture(scope="session")
def sample():
    """The ops of tests/cpp/support/sample_ops.cpp, which `make test` builds."""
    registry.load_library(next((BUILD / "tests" / "cpp").glob("libsample_ops.[sd]*")))
    return torch.ops.sample
