import argparse
import dataclasses
import json
from typing import Any

import torch

from opkiln._bench import linear, model, model_batch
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
    job = model.Job(options.model, scheme_of(options), *sizes, torch.get_num_threads())
    if options.batch is not None and "xnnpack" in options.peers:
        raise ValueError("--batch can't time xnnpack, whose program holds one sequence")
    kind: Any = model if options.batch is None else model_batch
    batches = () if options.batch is None else (options.batch or [32],)
    rows = kind.measure(job, *batches, options.peers, options.rounds)
    if options.json:
        print(json.dumps([dataclasses.asdict(row) for row in rows], indent=2))
        return
    print(
        f"{job.source}, {job.prompt_tokens} + {job.new_tokens} tokens, {job.threads} threads, "
        f"{native.active_isa()}"
    )
    print(kind.as_table(rows))


def run(options: argparse.Namespace) -> None:
    (_run_linear if options.what == "linear" else _run_model)(options)
