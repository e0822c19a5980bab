import argparse
import functools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from opkiln._base.files import check_not_input
from opkiln._checkpoints.contents import Contents
from opkiln._checkpoints.destination import check_spares_sources
from opkiln._checkpoints.loading import build_model, open_contents
from opkiln._checkpoints.source import locate
from opkiln._cli._common import (
    apply_threads,
    find_device,
)
from opkiln._cli._scheme import scheme_of
from opkiln._cli.flags.eval import DEFAULT_CONTEXT
from opkiln._models.build import context_limit
from opkiln._quality.plot import Row, check_plot, draw
from opkiln._quality.scoring import Reference, Score, Window, check_room, windows_of
from opkiln._quant.experts import opened_experts
from opkiln._quant.levels import describe_levels
from opkiln._quant.model import plan_jobs
from opkiln._quant.rules import Policy, Scheme
from opkiln._text.codecs import codec_of_checkpoint

# Several times what text takes, so that a huge file is never read whole.
_CHARACTERS_PER_TOKEN = 16


def _policies(options: argparse.Namespace) -> dict[str, Policy]:
    """With --compare alone, there is nothing to quantize."""
    scheme = scheme_of(options)
    if options.compare and scheme.keys() <= {"activations"}:
        return {}
    sizes = scheme.pop("size_mb", [])
    widths = scheme.pop("bits", [] if sizes else [Scheme.bits])
    if sizes:  # Then the widths are calibrated too, to compare like with like.
        scheme.setdefault("calibration", "self")
    note = f", {describe_levels(scheme['levels'])}" if "levels" in scheme else ""
    note += ", calibrated" * ("calibration" in scheme)
    policies = {f"{it} bit{'s' * (it > 1)}{note}": Policy.of(bits=it, **scheme) for it in widths}
    return policies | {f"{it:g} MB budget": Policy.of(size_mb=it, **scheme) for it in sizes}


def _read_text(path: Path, most_characters: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(most_characters)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: it is not UTF-8 text: {error}") from None


def _read_windows(
    options: argparse.Namespace, text: str, contents: Contents, model: Any
) -> list[Window]:
    limit = context_limit(model)
    if (context := options.context or min(DEFAULT_CONTEXT, limit)) > limit:
        raise ValueError(f"--context must be at most {limit} for this model, got {context}")
    if (codec := codec_of_checkpoint(contents)) is None:
        raise ValueError(f"{options.model} has no tokenizer")
    ids = codec.encode_text(text)[: options.max_tokens + 1]
    if len(ids) < 2:
        raise ValueError(f"{options.text} must hold at least two tokens, got {len(ids)}")
    # A model that was trained to start with a BOS token predicts badly without it.
    prefix = codec.start_tokens
    if (greatest := max(prefix + ids)) >= _vocabulary(model):
        raise ValueError(f"{options.model}: its tokenizer gives {greatest}, which the model lacks")
    return windows_of(ids, context, prefix)


def _vocabulary(model: Any) -> int:
    return model.config.get_text_config(decoder=True).vocab_size


def _size(model: Any) -> int:
    return sum(tensor.nbytes for tensor in {*model.state_dict(keep_vars=True).values()})


def _open_float(options: argparse.Namespace) -> tuple[Contents, Any]:
    contents = open_contents(options.model)
    if contents.layers:
        raise ValueError(
            f"{options.model} is already quantized: name the float model, and this after --compare"
        )
    model = build_model(contents, None)[0]
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(
            f"{options.model} is a {type(model).__name__}, not a causal language model"
        )
    return contents, model


def _measure(options: argparse.Namespace, policies: dict[str, Policy]) -> Iterator[Row]:
    """The float model's row, then one for each policy and each checkpoint."""
    device = find_device(options.device)
    text = _read_text(options.text, (options.max_tokens + 1) * _CHARACTERS_PER_TOKEN)
    checkpoints = [locate(name) for name in options.compare]
    contents, model = _open_float(options)
    with opened_experts(model):
        for policy in policies.values():
            plan_jobs(model, policy)  # A mistyped rule shows now, and not after the float pass.
    windows, vocabulary = _read_windows(options, text, contents, model), _vocabulary(model)
    check_room(windows, vocabulary)
    find_tokenizer = functools.partial(codec_of_checkpoint, contents)

    def row(name: str, size: int, score: Score) -> Row:
        return {"name": name, "bytes": size, **score._asdict(), "tokens": reference.tokens}

    def scored(name: str, stored: Contents, policy: Policy | None = None) -> Row:
        model = build_model(stored, None, policy)[0]
        if (own := _vocabulary(model)) != vocabulary:
            raise ValueError(f"{name} has {own} tokens, but {options.model} has {vocabulary}")
        size = _size(model)
        try:
            return row(name, size, reference.score(model.to(device, torch.float32)))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

    with tempfile.TemporaryFile() as file:
        size, reference = _size(model), Reference(windows, file)
        yield row("float", size, reference.record(model.to(device, torch.float32)))
        del model
        for name, policy in policies.items():
            yield scored(name, contents, policy.using(find_tokenizer, device))
        for name, path in zip(options.compare, checkpoints, strict=True):
            yield scored(name, open_contents(path, scheme_of(options).get("activations")))


def run(options: argparse.Namespace) -> None:
    apply_threads(options)
    if options.plot is not None:
        check_plot(options.plot)
        check_not_input(options.plot, [options.text], "the text")
        check_spares_sources(options.plot, map(locate, [options.model, *options.compare]))
    policies = _policies(options)
    width = max(map(len, ["float", *policies, *options.compare]))
    rows: list[Row] = []
    for row in _measure(options, policies):
        if not options.json:
            if not rows:
                print(f"{row['tokens']} tokens of {options.text}")
                print(f"{'':{width}}  {'MB':>9}  perplexity  KL divergence  same top token")
            print(
                f"{row['name']:{width}}  {row['bytes'] / 1e6:9.1f}  {row['perplexity']:10.6g}  "
                f"{row['kl_divergence']:13.5f}  {row['top1_agreement']:14.1%}",
                flush=True,
            )
        rows.append(row)
    if options.json:
        print(json.dumps(rows, indent=2))
    if options.plot is not None:
        end = 1 + len(policies)
        draw(options.plot, Path(options.model).name, rows[1:end], rows[end:])
