import argparse
import sys
from pathlib import Path

from opkiln._base.files import check_writable
from opkiln._base.progress import working_on
from opkiln._cli._common import apply_threads
from opkiln._cli._scheme import load_quantized
from opkiln._cli.flags.export import DEFAULT_CONTEXT
from opkiln._models.build import build_decoder, context_limit, export_decoder
from opkiln._ops import native
from opkiln._text.codecs import codec_of_model
from opkiln._text.constants import text_constants


def run(options: argparse.Namespace) -> None:
    native.executorch_adapter()
    check_writable(options.output)
    if options.output.exists() and options.output.resolve() == Path(options.model).resolve():
        raise ValueError(f"--output would overwrite the model, {options.model}")
    apply_threads(options)
    model = load_quantized(options)
    codec = codec_of_model(model)
    if codec is None:
        print(
            f"opkiln: {options.model} has no tokenizer, so the program takes token ids only",
            file=sys.stderr,
        )
    constants = text_constants(model, codec)
    decoder = build_decoder(model, options.context or min(DEFAULT_CONTEXT, context_limit(model)))
    with working_on("Exporting"):
        export_decoder(decoder, options.output, constants)
    size = options.output.stat().st_size / 1e6
    print(f"wrote {options.output}: {size:.1f} MB, for a context of {decoder.context} tokens")
