"""Writes a serialized program, with a checksum of its structure."""

import struct
import zlib
from pathlib import Path
from typing import Any, BinaryIO

from opkiln._base.files import replacing

# A cache line, so that a line of a tile is read in one access straight from where it was loaded.
CONSTANT_ALIGNMENT = 64

# ExecuTorch ignores what follows a program. src/runtimes/executorch/program/verify.cpp reads this:
# a mark, the size of the program's FlatBuffer, and its CRC-32.
_CHECKSUM = struct.Struct("<8sII")
_MARK = b"opkilnCK"


class _Checksumming:
    """A file that notes the first piece written to it, which is the program's FlatBuffer."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.checksum = b""

    def write(self, piece: bytes) -> int:
        self.checksum = self.checksum or _CHECKSUM.pack(_MARK, len(piece), zlib.crc32(piece))
        return self._file.write(piece)


def save_program(serialized: Any, path: Path) -> None:
    """Saves what has ExecuTorch's ``write_to_file``. A failure leaves any old file whole."""
    with replacing(path) as file:
        serialized.write_to_file(checksumming := _Checksumming(file))
        file.write(checksumming.checksum)
