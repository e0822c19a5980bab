import argparse
import sys

from opkiln._checkpoints.destination import check_destination
from opkiln._checkpoints.loading import build_model, open_to_quantize
from opkiln._checkpoints.lone_tokenizer import check_serves, lone_tokenizer
from opkiln._checkpoints.saving import write_model
from opkiln._checkpoints.source import locate_inputs
from opkiln._cli._common import apply_threads, find_device
from opkiln._cli._scheme import scheme_of
from opkiln._text.codecs import codec_of_checkpoint


def run(options: argparse.Namespace) -> None:
    apply_threads(options)
    device = find_device(options.device)
    output = options.output.expanduser()
    check_destination(output)  # Before a download.
    inputs = locate_inputs(options.model, options.adapter)
    check_destination(output, inputs)
    contents, policy = open_to_quantize(inputs[0], scheme_of(options), options.adapter)
    contents.tokenizer_files = dict(contents.tokenizer_files)  # A GGUF's may be refused.
    if lone_tokenizer(output):
        check_serves(output, contents.tokenizer_files, contents.config.get("vocab_size", int, None))
    policy = policy and policy.using(lambda: codec_of_checkpoint(contents), device)
    model, report = build_model(contents, None, policy)
    if report is not None:
        print(report if options.report else report.summary(), file=sys.stderr)
    if contents.layers and contents.adapters:
        print("opkiln: the quantized layers that the adapter changes get 8 bits", file=sys.stderr)
    elif contents.layers and report is not None:
        print("opkiln: the layers that were already quantized keep their values", file=sys.stderr)
    files = write_model(model, output)
    size = sum(path.stat().st_size for path in files if path.suffix == ".safetensors")
    print(f"wrote {options.output}: {size / 1e6:.1f} MB of weights")
