import contextlib
import threading
from collections.abc import Iterator

from tqdm.auto import tqdm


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
