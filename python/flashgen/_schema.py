"""The library's element types and arguments, in PyTorch's terms. torch.compile cannot trace it."""

from __future__ import annotations

import functools
from typing import Literal, NamedTuple

import torch

from flashgen import _native


class Argument(NamedTuple):
    """A field of fg_args that holds a feature's value."""

    kind: Literal["real", "length", "bound", "tensor", "address"]
    feature: int
    rank: int


@functools.cache
def arguments() -> dict[str, Argument]:
    rows = _native.schema()["arguments"]
    return {row["name"]: Argument(row["kind"], row["feature"], row["rank"]) for row in rows}


@functools.cache
def constants() -> dict[torch.dtype, int]:
    """The FG_DTYPE of each dtype that the library and this PyTorch both have."""
    rows = [row for row in _native.schema()["dtypes"] if hasattr(torch, row["array_name"])]
    found = {getattr(torch, row["array_name"]): row["value"] for row in rows}
    return {**found, torch.bool: found[torch.uint8]}


@functools.cache
def dtypes(trait: Literal["qkv", "cache", "scaled"]) -> tuple[torch.dtype, ...]:
    """Those that Q, K and V may have; that a cache may have besides; or that need its scales."""
    values = {row["value"] for row in _native.schema()["dtypes"] if row[trait]}
    return tuple(dtype for dtype, value in constants().items() if value in values)
