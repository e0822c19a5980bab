import contextlib
import logging
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def logs_disabled(level: int) -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, level))
    try:
        yield
    finally:
        logging.disable(disabled)


@contextlib.contextmanager
def quiet_dependencies() -> Iterator[None]:
    """Hides the deprecations that ExecuTorch's imports warn of, which a user can't mend."""
    with logs_disabled(logging.WARNING), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
