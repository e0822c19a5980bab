import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm.auto import tqdm

_Item = TypeVar("_Item")


def steps(items: Iterable[_Item], description: str, unit: str) -> Iterable[_Item]:
    """``items``, with a progress bar on a terminal if they take long."""
    return tqdm(items, desc=description, unit=unit, delay=1, leave=False, disable=None)


@contextlib.contextmanager
def working_on(description: str) -> Iterator[None]:
    """A running clock on a terminal, for a long step that reports no progress of its own."""
    done = threading.Event()
    with tqdm(desc=description, bar_format="{desc}: {elapsed}", leave=False, disable=None) as bar:

        def tick() -> None:
            while not done.wait(0.5):
                bar.refresh()

        clock = threading.Thread(target=tick, daemon=True)
        clock.start()
        try:
            yield
        finally:
            done.set()
            clock.join()
