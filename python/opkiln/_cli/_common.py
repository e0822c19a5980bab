"""What several commands do with their options."""

import argparse
import os

import torch

from opkiln._base.checks import check_device
from opkiln._ops import native


def limit_threads() -> None:
    """Holds PyTorch to the performance cores and any CPU quota, unless the user set its count."""
    if os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS"):
        return
    if (limit := native.detect_cpus().thread_limit) < torch.get_num_threads():
        torch.set_num_threads(limit)


def apply_threads(options: argparse.Namespace) -> None:
    if options.threads is None:
        limit_threads()
    else:
        torch.set_num_threads(options.threads)


def find_device(name: str) -> torch.device:
    return check_device("--device", name)
