"""Runs the endpoints on uvicorn."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from opkiln._serve.access import Access
from opkiln._serve.app import Limits, make_app
from opkiln._serve.engine import Engine
from opkiln._text.language_model import LanguageModel, parts_of


class Server:
    def __init__(self, model: LanguageModel, name: str, access: Access, limits: Limits) -> None:
        self._engine = Engine(parts_of(model)[1])
        config = uvicorn.Config(
            make_app(model, name, self._engine, access, limits),
            interface="asgi3",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_config=None,
            access_log=False,  # A URL can hold anything.
        )
        self._http = uvicorn.Server(config)

    def run(self, listener: socket.socket) -> None:
        """Serves until :meth:`stop`.

        The model runs in the calling thread. Another would get a second team of OpenMP's, and with
        more threads than cores, neither team spins between kernels.
        """
        with ThreadPoolExecutor(1, "opkiln-http") as thread:
            http = thread.submit(self._http.run, [listener])
            http.add_done_callback(lambda _: self._engine.stop())
            try:
                self._engine.run()
            finally:
                self._http.should_exit = self._http.force_exit = True
        http.result()

    def stop(self, *_: object) -> None:
        """Takes no more requests, and finishes those that it has. A second call drops them."""
        self._http.force_exit = self._http.should_exit
        self._http.should_exit = True

    def stop_on_signals(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.stop)
