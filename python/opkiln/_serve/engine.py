"""Steps the scheduler in one thread, for requests that an event loop serves in another."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator, Sequence

from opkiln._text.answer import Answer
from opkiln._text.scheduler import Scheduler


class Engine:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._has_news = threading.Event()
        self._is_stopped = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._watchers: set[asyncio.Event] = set()

    def run(self) -> None:
        """Until :meth:`stop`."""
        while not self._is_stopped:
            self._has_news.wait()
            self._has_news.clear()
            while not self._is_stopped and self._scheduler.advance():
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    if self._loop is not None:
                        self._loop.call_soon_threadsafe(self._wake_watchers)

    def stop(self) -> None:
        self._is_stopped = True
        self._has_news.set()

    @contextlib.contextmanager
    def making(self, answers: Sequence[Answer]) -> Iterator[asyncio.Event]:
        """Gives an event that each step sets. What is unfinished at the end frees its pages."""
        self._loop, stepped = asyncio.get_running_loop(), asyncio.Event()
        self._watchers.add(stepped)
        try:
            with self._scheduler.serving(answers):
                self._has_news.set()
                yield stepped
        finally:
            self._watchers.discard(stepped)

    def _wake_watchers(self) -> None:
        for event in self._watchers:
            event.set()
