"""From a caller's keywords to the options and named tensors of a pass. torch.compile traces it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypedDict, cast

import torch
from torch import Tensor

from flashgen import _native

# Tensors go by the names of their fields in fg_args. A variant's have INPUT before their own, and
# the gradient of an optional tensor has GRADIENT before that tensor's.
Tensors = dict[str, Tensor]
INPUT, GRADIENT = "inputs.", "d_"

Causal = bool | Literal["bottom_right", "top_left"]


class Features(TypedDict, total=False):
    """The keywords that attention, attention_with_cache and tile_map share."""

    window: tuple[int | None, int | None] | None
    chunk: int | None
    softcap: float | None
    alibi_slopes: Tensor | None
    mask: Tensor | None
    bias: Tensor | None
    sinks: Tensor | None
    dropout: float
    variant: str | os.PathLike[str] | None
    inputs: Mapping[str, float | Tensor] | None
    tile_map: Tensor | None
    batch_invariant: bool
    tiling: str | None
    family: Literal["sm80", "sm90"] | None
    shared_limit: int | None


class Options(NamedTuple):
    """All of a call but its tensors."""

    causal: int = _native.NOT_CAUSAL
    scale: float | None = None
    deterministic: bool = False
    window_left: int = -1
    window_right: int = -1
    chunk: int | None = None
    softcap: float = 0.0
    dropout: float = 0.0
    variant: str = ""
    variant_file: str = ""
    parameters: str = ""  # the names of `values`, between spaces
    values: tuple[float, ...] = ()
    batch_invariant: bool = False
    tiling: str = ""
    family: str = ""
    shared_limit: int = 0
    decode: bool | None = None
    rotary: int = 0


# The same fields, as the arguments of an operator.
SCHEMA = (
    "int causal, float? scale, bool deterministic, SymInt window_left, SymInt window_right, "
    "SymInt? chunk, float softcap, float dropout, str variant, str variant_file, str parameters, "
    "Scalar[] values, bool batch_invariant, str tiling, str family, int shared_limit, "
    "bool? decode, int rotary"
)

_KEYWORDS = tuple(Features.__annotations__)
_TENSOR_KEYWORDS = ("alibi_slopes", "mask", "bias", "sinks", "tile_map")
_CAUSAL = {
    False: _native.NOT_CAUSAL,
    True: _native.BOTTOM_RIGHT,
    "bottom_right": _native.BOTTOM_RIGHT,
    "top_left": _native.TOP_LEFT,
}


def require_tensors(tensors: Mapping[str, object]) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}; it must be a tensor")


def given(**tensors: Tensor | None) -> Tensors:
    """Those that are not None."""
    found = {name: x for name, x in tensors.items() if x is not None}
    require_tensors(found)
    return found


def _real(name: str, value: object) -> float:
    if isinstance(value, Tensor) and value.requires_grad:
        raise ValueError(f"{name} requires a gradient, but only a number can stand there")
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a number")
    return float(value)


def _whole(name: str, value: Any, default: int) -> int:
    if value is None:
        return default
    if isinstance(value, (int, torch.SymInt)):
        return cast(int, value)
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a whole number")
    return int(value)


def _text(name: str, value: object) -> str:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a string")
    return value or ""


def _read_window(window: object) -> tuple[int, int]:
    if window is None:
        return -1, -1
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise ValueError(f"window is {window!r}; it must be (left, right)")
    return _whole("window[0]", window[0], -1), _whole("window[1]", window[1], -1)


def _read_variant(variant: object) -> tuple[str, str]:
    """Its text or its file."""
    if isinstance(variant, os.PathLike):
        return "", str(variant)
    text = _text("variant", variant)
    return ("", text) if text.endswith(".lua") and "\n" not in text else (text, "")


def _read_inputs(inputs: Mapping[str, float | Tensor], tensors: Tensors) -> dict[str, float]:
    """Returns the parameters, and adds the rest to `tensors`."""
    parameters: dict[str, float] = {}
    for name, x in inputs.items():
        if not isinstance(name, str) or not name.isidentifier():
            raise ValueError(f"inputs has the key {name!r}, which no variant can declare")
        if isinstance(x, Tensor):
            tensors[INPUT + name] = x
        else:
            parameters[name] = x if isinstance(x, (int, torch.SymInt)) else _real(INPUT + name, x)
    return parameters


def read(
    tensors: Tensors,
    causal: Causal,
    scale: float | None,
    features: Features,
    deterministic: bool = False,
    decode: bool | None = None,
) -> Options:
    """Returns the options, and adds the features' tensors to `tensors`."""
    if not isinstance(causal, (int, str)) or causal not in _CAUSAL:
        raise ValueError(f"causal is {causal!r}; allowed: False, True, 'bottom_right', 'top_left'")
    if scale is not None:
        scale = _real("scale", scale)
    if not features and decode is None:
        return Options(_CAUSAL[causal], scale, bool(deterministic))

    for name, x in features.items():
        if name not in _KEYWORDS:
            raise TypeError(f"there is no keyword argument '{name}'")
        if x is not None and name in _TENSOR_KEYWORDS:
            require_tensors({name: x})
            tensors[name] = x
    get = features.get
    parameters = _read_inputs(features.get("inputs") or {}, tensors)
    chunk, softcap = get("chunk"), get("softcap")
    return Options(
        _CAUSAL[causal],
        scale,
        bool(deterministic),
        *_read_window(get("window")),
        None if chunk is None else _whole("chunk", chunk, 0),
        0.0 if softcap is None else _real("softcap", softcap),
        _real("dropout", get("dropout", 0.0)),
        *_read_variant(get("variant")),
        " ".join(parameters),
        tuple(parameters.values()),
        bool(get("batch_invariant")),
        _text("tiling", get("tiling")),
        _text("family", get("family")),
        _whole("shared_limit", get("shared_limit"), 0),
        None if decode is None else bool(decode),
    )
