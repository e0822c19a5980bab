import argparse
from pathlib import Path

from opkiln._checkpoints.saving import check_destination, save_model
from opkiln._cli._common import apply_threads
from opkiln._cli._scheme import load_quantized


def run(options: argparse.Namespace) -> None:
    apply_threads(options)
    source = Path(options.model).expanduser().resolve()
    holder = source.parent if source.suffix.lower() in (".safetensors", ".json") else source
    if options.output.resolve() == holder:
        raise ValueError(f"--output would overwrite the model, {options.model}")
    check_destination(options.output)
    save_model(
        load_quantized(options, keep_dtype=True, lists_layers=options.report), options.output
    )
    size = sum(path.stat().st_size for path in options.output.glob("model*.safetensors"))
    print(f"wrote {options.output}: {size / 1e6:.1f} MB of weights")
