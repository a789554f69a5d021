"""A variant that is given as a path, or as a list of variants. This needs no PyTorch."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from pathlib import Path

Variant = str | os.PathLike[str]

_BETWEEN_PARTS = "\n%%\n"  # as templates/variant/parts.lua reads it

# torch.compile cannot read files. So until a pass runs, a path among several parts stands in their
# text after this mark, and the mark alone stands for the name of the whole.
_UNREAD = "%%file "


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


def join(parts: Sequence[object]) -> tuple[str, str]:
    """The text and the file that `resolve` takes. No file is read yet."""
    texts, file = [], ""
    for part in parts:
        if is_path(part):
            if len(parts) == 1:
                return "", str(part)
            part, file = _UNREAD + str(part), _UNREAD
        elif callable(part):
            raise TypeError("variant is a Python function; pass it as score_mod or mask_mod")
        elif not isinstance(part, str):
            raise TypeError(f"variant is a {type(part).__name__}; it must be a string or a path")
        elif not part:
            raise ValueError("variant is empty; give Lua text, the path of a .lua file, or None")
        texts.append(part)
    return _BETWEEN_PARTS.join(texts), file


def resolve(text: str, file: str) -> tuple[str, str]:
    """The whole text, and the file that it is from if there is just one."""
    if file != _UNREAD:
        return text_of(file) if file else text, file
    parts = text.split(_BETWEEN_PARTS)
    texts = (text_of(x.removeprefix(_UNREAD)) if x.startswith(_UNREAD) else x for x in parts)
    return _BETWEEN_PARTS.join(texts), ""


def compose(*variants: Variant) -> str:
    """The text of the one variant that attention makes of a list of these texts and paths.

    Their scores apply in order, and a key is seen where all their masks show it.
    """
    return resolve(*join(variants))[0]
