import argparse
import sys
from pathlib import Path

from opkiln._base.files import check_not_input, check_writable
from opkiln._base.progress import working_on
from opkiln._checkpoints.destination import check_spares_sources
from opkiln._checkpoints.source import locate_inputs
from opkiln._cli._text import open_language_model
from opkiln._ops import native
from opkiln._text.language_model import is_program
from opkiln._text.preview import preview


def run(options: argparse.Namespace) -> None:
    native.executorch_adapter()
    check_writable(options.output)
    if isinstance(text := getattr(options, "calibration", None), Path):
        check_not_input(options.output, [text], "the calibration text")
    if Path(options.model).expanduser().exists():  # The export itself checks a hub id's files.
        check_spares_sources(options.output, locate_inputs(options.model, options.adapter))
    if not is_program(options.model):
        preview(options.model, exports=True)
    model = open_language_model(options)
    if not model.has_tokenizer:
        print(
            f"opkiln: {options.model} has no tokenizer, so the program takes token ids only",
            file=sys.stderr,
        )
    with working_on("Exporting"):
        model.export(options.output, options.target)
    size = options.output.stat().st_size / 1e6
    print(f"wrote {options.output}: {size:.1f} MB, for a context of {model.export_context} tokens")
