import argparse
import sys
from pathlib import Path
from typing import Any

from opkiln._base.files import check_writable
from opkiln._base.progress import working_on
from opkiln._checkpoints.tokenizer import find_tokenizer
from opkiln._cli._common import add_threads_option, apply_threads, count_up_to
from opkiln._cli._scheme import add_scheme_options, load_quantized
from opkiln._models.build import MAX_CONTEXT, build_decoder, context_limit, export_decoder
from opkiln._ops import native
from opkiln._text.constants import text_constants

_DEFAULT_CONTEXT = 2048


def add_parser(subcommands: Any) -> None:
    parser = subcommands.add_parser(
        "export", help="write a language model as a .pte that generates text by itself"
    )
    parser.add_argument("model", help="a Hugging Face id, a folder or a GGUF file")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the .pte to write")
    parser.add_argument(
        "--context",
        type=count_up_to(MAX_CONTEXT, least=2),
        help=f"the most tokens of prompt and answer together (default: {_DEFAULT_CONTEXT}, "
        "or the model's limit if that is lower)",
    )
    add_threads_option(parser)
    add_scheme_options(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    native.executorch_adapter()
    check_writable(options.output)
    if options.output.exists() and options.output.resolve() == Path(options.model).resolve():
        raise ValueError(f"--output would overwrite the model, {options.model}")
    apply_threads(options)
    model = load_quantized(options)
    tokenizer = find_tokenizer(options.model)
    if tokenizer is None:
        print(
            f"opkiln: {options.model} has no tokenizer, so the program takes token ids only",
            file=sys.stderr,
        )
    constants = text_constants(model, tokenizer)
    decoder = build_decoder(model, options.context or min(_DEFAULT_CONTEXT, context_limit(model)))
    with working_on("Exporting"):
        export_decoder(decoder, options.output, constants)
    size = options.output.stat().st_size / 1e6
    print(f"wrote {options.output}: {size:.1f} MB, for a context of {decoder.context} tokens")
