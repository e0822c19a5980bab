"""Several tables as one int32 tensor, which opkiln-run reads straight from its memory map.

The first word is the Adler-32 of the rest. Each table is its size in bytes, then its bytes, padded
to a whole word. Numbers are little-endian and take a word each.
"""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

Table = bytes | Sequence[Any]


def pack_tables(tables: Iterable[Table]) -> torch.Tensor:
    body = bytearray()
    for table in tables:
        data = table if isinstance(table, bytes) else np.array(table, "<i4").tobytes()
        body += len(data).to_bytes(4, "little") + data + bytes(-len(data) % 4)
    body[:0] = zlib.adler32(body).to_bytes(4, "little")
    return torch.frombuffer(body, dtype=torch.int32)


def rows_table(rows: Iterable[Sequence[int]]) -> Table:
    """Each row is its length, then its numbers."""
    return [number for row in rows for number in (len(row), *row)]


def unpack_tables(packed: torch.Tensor) -> list[bytes]:
    data = packed.numpy().tobytes()
    if data[:4] != zlib.adler32(data[4:]).to_bytes(4, "little"):
        raise ValueError("its checksum is wrong")
    tables, at = [], 4
    while at < len(data):
        size = int.from_bytes(data[at : at + 4], "little")
        tables.append(data[at + 4 : at + 4 + size])
        at += 4 + size + -size % 4
    return tables


def numbers_of(table: bytes) -> list[int]:
    return np.frombuffer(table, "<i4").tolist()
