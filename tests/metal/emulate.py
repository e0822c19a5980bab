"""Runs a Python module with the emulator as the mps device of check_op and `opkiln check`.

Usage: emulate.py MODULE [ARGUMENT...]

    python tests/metal/emulate.py opkiln check --device mps --ops my_ops
    python tests/metal/emulate.py pytest path/to/my_ops/tests

It needs the libraries that `make install-with-tests` builds.
"""

import contextlib
import ctypes
import os
import runpy
import sys
from pathlib import Path

import torch

BUILDS = Path(__file__).resolve().parents[2] / "build"
MOCK = BUILDS / "dev/tests/metal/libmock_mps.so"
# `make sanitize` names its own, which has no PyTorch adapter and so no mock of MPS.
BUILD = BUILDS / os.environ.get("OPKILN_TEST_BUILD", "dev")
EXECUTORCH_ADAPTER = BUILD / "tests/metal/libexecutorch_on_emulator.so"
MISSING = "the Metal emulator is not built; it needs x86-64 Linux and clang 19 or later"


class Mps:
    """The mock of PyTorch's MPS functions. Make it before opkiln is imported."""

    def __init__(self):
        if "opkiln" in sys.modules:
            raise RuntimeError("the Metal emulator must be loaded before opkiln")
        ctypes.CDLL(str(BUILD / "tests/metal/libmetal_emulator.so"))  # The mock then shares it.
        self.mock = ctypes.CDLL(str(MOCK), ctypes.RTLD_GLOBAL)
        self.mock.mock_mps_last_fault.restype = ctypes.c_char_p

    @contextlib.contextmanager
    def __call__(self):
        """Within it, this thread's calls of ops take their CPU tensors for mps ones."""
        self.mock.mock_mps_switch(True)
        try:
            yield
        except RuntimeError as error:
            if not (fault := self.mock.mock_mps_last_fault()):
                raise
            raise RuntimeError(f"{error}: {fault.decode()}") from error
        finally:
            self.mock.mock_mps_switch(False)

    def serve_checks(self):
        import opkiln._cli.check
        import opkiln.testing  # noqa: F401
        from opkiln._ops import native
        from opkiln._testing import call

        emulated = call.Kernel("mps", "emulated")
        copies, limited_to = call.Call.copies, native.limited_to
        is_present, kernels_on = call.is_present, call.kernels_on

        def copies_here(self, device="cpu", layout=call.dense):
            return copies(self, "cpu" if device == "mps" else device, layout)

        def kernels_here(op, device):
            return [emulated if it.device == "mps" else it for it in kernels_on(op, device)]

        call.Call.copies = copies_here
        native.limited_to = lambda isa: self() if isa == emulated.isa else limited_to(isa)
        torch.backends.mps.get_name = lambda: "opkiln's emulator"
        _replace(is_present, lambda device: device == "mps" or is_present(device))
        _replace(kernels_on, kernels_here)


def _replace(function, other):
    """In each of opkiln's modules that has imported it."""
    for name, module in list(sys.modules.items()):
        if name.startswith("opkiln.") and vars(module).get(function.__name__) is function:
            setattr(module, function.__name__, other)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    if not MOCK.exists():
        sys.exit(MISSING)
    Mps().serve_checks()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
