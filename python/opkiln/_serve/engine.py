"""Steps the scheduler in one thread, for requests that an event loop serves in another."""

import asyncio
import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator, Sequence

from opkiln._text.answer import Answer
from opkiln._text.scheduler import Scheduler

# Sending a chunk, and reading it, takes as long as a small model's token does in a batch. So many
# streams get theirs in rounds, with several tokens in each.
_SECONDS_FOR_EACH_STREAM, _LONGEST_ROUND = 0.003, 0.1


@dataclasses.dataclass(eq=False)
class _Watcher:
    answers: Sequence[Answer]
    streams: bool
    has_news: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)
    milestones: int = 0  # First tokens and ends, which never wait for a round.


class Engine:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._has_work = threading.Event()
        self._is_stopped = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._watchers: set[_Watcher] = set()
        self._last_round = 0.0

    def run(self) -> None:
        """Until :meth:`stop`."""
        while not self._is_stopped:
            self._has_work.wait()
            self._has_work.clear()
            while not self._is_stopped and self._scheduler.advance():
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    if self._loop is not None:
                        self._loop.call_soon_threadsafe(self._wake_watchers)

    def stop(self) -> None:
        self._is_stopped = True
        self._has_work.set()

    @contextlib.contextmanager
    def making(self, answers: Sequence[Answer], streams: bool) -> Iterator[asyncio.Event]:
        """Gives an event that is set as they go on. What is unfinished at the end is dropped."""
        self._loop, watcher = asyncio.get_running_loop(), _Watcher(answers, streams)
        self._watchers.add(watcher)
        try:
            with self._scheduler.serving(answers):
                self._has_work.set()
                yield watcher.has_news
        finally:
            self._watchers.discard(watcher)

    def _wake_watchers(self) -> None:
        now, streams = time.monotonic(), sum(len(it.answers) for it in self._watchers if it.streams)
        is_round = now >= self._last_round + min(
            (streams - 1) * _SECONDS_FOR_EACH_STREAM, _LONGEST_ROUND
        )
        self._last_round = now if is_round else self._last_round
        for watcher in self._watchers:
            milestones = sum(bool(it.result.tokens) + it.is_done for it in watcher.answers)
            if milestones > watcher.milestones or (is_round and watcher.streams):
                watcher.milestones = milestones
                watcher.has_news.set()
