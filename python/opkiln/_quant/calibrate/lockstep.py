"""Calls of a model that can wait in the middle of its forward.

A layer needs its inputs from every example before any example may go past it. Calls that wait make
that one pass over any module, with no knowledge of its structure. Threads serve as coroutines: only
one runs at a time, so results repeat.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch


class _Closed(BaseException):
    """Unwinds a call that is no longer wanted."""


class Call:
    def __init__(self, function: Callable[[], Any]) -> None:
        self.waits_at: Hashable | None = None
        self.input: Any = None
        self.residual: Any = None
        self.result: Any = None
        self._function = function
        self._error: BaseException | None = None
        self._is_closed = False
        self._may_run, self._has_stopped = threading.Semaphore(0), threading.Semaphore(0)
        self.thread = threading.Thread(target=self._run, daemon=True)

    def _run(self) -> None:
        try:
            with torch.no_grad():
                self.result = self._function()
        except _Closed:
            pass
        except BaseException as error:
            self._error = error
        self._has_stopped.release()

    def advance(self) -> None:
        """Runs the call until it waits or ends."""
        if self.thread.ident is None:
            self.thread.start()
        else:
            self._may_run.release()
        self._has_stopped.acquire()
        if self._error is not None:
            raise self._error

    def wait(self, place: Hashable, input: torch.Tensor) -> None:
        """For the call's own thread."""
        self.waits_at, self.input = place, input
        self._has_stopped.release()
        self._may_run.acquire()
        self.waits_at = self.input = None
        if self._is_closed:
            raise _Closed

    def close(self) -> None:
        self._is_closed = True
        self._may_run.release()
        if self.thread.ident is not None:
            self.thread.join()
