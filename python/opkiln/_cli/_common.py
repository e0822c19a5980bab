"""What several commands do with their options."""

import argparse

import torch

from opkiln._base.checks import check_device


def apply_threads(options: argparse.Namespace) -> None:
    if options.threads is not None:
        torch.set_num_threads(options.threads)


def find_device(name: str) -> torch.device:
    return check_device("--device", name)
