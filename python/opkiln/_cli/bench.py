import argparse
import dataclasses
import json
from typing import Any

import torch

from opkiln._base.checks import check_device
from opkiln._bench import USUAL_MODEL_PEERS, linear, model, model_batch
from opkiln._cli._common import apply_threads
from opkiln._cli._scheme import scheme_of
from opkiln._ops import native


def _run_linear(options: argparse.Namespace) -> None:
    apply_threads(options)
    w = linear.random_weight(options.n, options.k)
    entrants = linear.contenders(w, options.peers, **scheme_of(options))
    rows = linear.measure(w, entrants, options.m, options.rounds)
    if options.json:
        print(json.dumps([dataclasses.asdict(row) for row in rows], indent=2))
        return
    threads = torch.get_num_threads()
    print(f"N = {options.n}, K = {options.k}, {threads} threads, {native.active_isa()}")
    print(linear.as_table(rows))


def _run_model(options: argparse.Namespace) -> None:
    apply_threads(options)
    sizes = (options.prompt_tokens, options.new_tokens)
    device = check_device("--device", options.device)
    job = model.Job(options.model, scheme_of(options), *sizes, torch.get_num_threads(), str(device))
    peers, batches = options.peers, None if options.batch is None else options.batch or [32]
    if device.type != "cpu":
        if peers:
            raise ValueError(f"--peers are timed only on a CPU, not on {device}")
        batches = batches or [1]
    elif peers is None:
        peers = USUAL_MODEL_PEERS
    if batches and "xnnpack" in (peers or ()):
        raise ValueError("--batch can't time xnnpack, whose program holds one sequence")
    kind: Any = model_batch if batches else model
    rows = kind.measure(job, *([batches] if batches else []), peers or (), options.rounds)
    if options.json:
        print(json.dumps([dataclasses.asdict(row) for row in rows], indent=2))
        return
    machine = f"{job.threads} threads, {native.active_isa()}"
    if device.type == "cuda":
        machine = torch.cuda.get_device_name(device)
    print(f"{job.source}, {job.prompt_tokens} + {job.new_tokens} tokens, {machine}")
    print(kind.as_table(rows))


def run(options: argparse.Namespace) -> None:
    (_run_linear if options.what == "linear" else _run_model)(options)
