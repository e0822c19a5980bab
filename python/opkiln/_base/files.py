"""Writing a file so that a failure harms nothing."""

import contextlib
import os
import secrets
import signal
import stat
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

PathLike = str | os.PathLike[str]


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "opkiln"


def target_of(path: Path) -> Path:
    """Where a write to ``path`` goes. ``absent/../name`` does not exist, though ``name`` may."""
    return Path(os.path.realpath(path))


def check_replaceable(path: Path) -> None:
    """Refuses anything but a plain file, or none."""
    for place in (path, target_of(path)):
        if place.is_dir():
            raise IsADirectoryError(f"can't write {path}: it is a folder")
        if place.exists() and not place.is_file():
            raise OSError(f"can't write {path}: it is a pipe, a socket or a device")


def check_writable(path: Path) -> None:
    """Refuses a bad destination before the long work that would fill it."""
    check_replaceable(path)
    folder = target_of(path).parent if path.is_symlink() else path.parent
    if not folder.is_dir():
        raise FileNotFoundError(f"can't write {path}: there is no folder {folder}")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"can't write {path}: its folder is read-only")


def check_not_input(output: Path, inputs: Iterable[Path], role: str = "the model") -> None:
    """Refuses an output that is one of ``inputs`` under any name."""
    target = target_of(output)
    for path in inputs:
        if target.exists() and path.exists() and target.samefile(path):
            raise ValueError(f"writing {output} would overwrite {role}, {path}")


def copy_permissions(old: Path, new: Path) -> None:
    """Gives ``new`` the mode of ``old``, and its group and owner where the system allows that."""
    status = old.stat()
    for owner in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(new, *owner)
    with contextlib.suppress(PermissionError):  # Some file systems have no modes.
        new.chmod(stat.S_IMODE(status.st_mode))


def flush(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _Terminated(BaseException):
    pass


@contextlib.contextmanager
def cleaning_up_on_sigterm() -> Iterator[None]:
    """Lets ``finally`` blocks run before SIGTERM ends the process, unless it has a handler."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    arrived = False

    def interrupt(*_: Any) -> None:
        nonlocal arrived
        if not arrived:
            arrived = True
            raise _Terminated

    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if arrived:
            signal.raise_signal(signal.SIGTERM)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of ``path`` once it is whole. A failure leaves the old one."""
    check_replaceable(path)
    target = target_of(path)
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    with cleaning_up_on_sigterm():
        try:
            with partial.open("xb") as file:
                if target.exists():
                    copy_permissions(target, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from error
        finally:
            partial.unlink(missing_ok=True)
