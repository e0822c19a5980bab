import argparse
import os
import sys

from opkiln._cli._text import open_language_model

try:
    from opkiln._serve.access import Access
    from opkiln._serve.app import Limits
    from opkiln._serve.server import Server
except ModuleNotFoundError as error:
    raise ImportError(f"serving needs {error.name}: pip install 'opkiln[serve]'") from None


def run(options: argparse.Namespace) -> None:
    key = os.environ.get("OPKILN_API_KEY") if options.api_key is None else options.api_key
    access = Access(options.host, options.port, key)
    limits = Limits(options.max_queue, options.max_body_mb << 20, options.max_new_tokens)
    with access.listen() as listener:  # Before the model loads, which can take minutes.
        model = open_language_model(
            options, max_sequences=options.max_sequences, cache_tokens=options.cache_tokens
        )
        name = options.name or options.model
        server = Server(model, name, access, limits)
        server.stop_on_signals()
        address, port = listener.getsockname()[:2]
        host = f"[{address}]" if ":" in address else address
        print(f"opkiln: serving {name} at http://{host}:{port}/v1", file=sys.stderr, flush=True)
        server.run(listener)
