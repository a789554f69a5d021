"""A variant that is given as a path. This needs no PyTorch."""

from __future__ import annotations

import functools
import os
from pathlib import Path


def is_path(variant: object) -> bool:
    if isinstance(variant, str):
        return variant.endswith(".lua") and "\n" not in variant
    return isinstance(variant, os.PathLike)


@functools.lru_cache(maxsize=64)
def _read(path: str, *_version: int) -> str:
    text = Path(path).read_bytes().decode(errors="surrogateescape")
    if not text:
        raise ValueError(f"the variant {path} is empty")
    return text


def text_of(path: str) -> str:
    """The file is read again only when it has changed."""
    status = os.stat(path)
    return _read(path, status.st_ino, status.st_size, status.st_mtime_ns)
