"""The Lua that a mod's trace writes, and PyTorch's rules for the types of its values.

Lua has one kind of integer and one of float. So each term keeps the dtype that PyTorch would give
it, and is converted or wrapped round where the two would differ.
"""

from __future__ import annotations

import math
import numbers
from typing import NamedTuple

import torch
from torch import Tensor

_MOST_PARAMETERS = 12  # of a variant's 20, so that it still composes with others
_LARGEST_PARAMETER = 1e30  # beyond it a float stands for "hidden", and will not change

# The dtype in which a variant reads a tensor of each dtype.
_STORED = {
    **{x: x for x in (torch.bool, torch.uint8, torch.int32, torch.int64)},
    **{x: x for x in (torch.float16, torch.bfloat16, torch.float32)},
    **{torch.int8: torch.int32, torch.int16: torch.int32, torch.float64: torch.float32},
}


class Untraceable(ValueError):
    """Not a TypeError, which a tensor's operators would take for NotImplemented."""


class Term(NamedTuple):
    """One value, or a tensor that still lacks indices."""

    text: str
    dtype: torch.dtype
    natural: bool = False  # it is an integer that cannot be negative
    number: float | None = None  # the Python number that it is, which yields to a tensor's dtype
    axes: int = 0


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def promote(*terms: Term) -> torch.dtype:
    """The dtype in which PyTorch combines them."""
    dtype = torch.bool
    for term in sorted(terms, key=lambda term: term.number is not None):
        if term.number is None or _kind(term.dtype) > _kind(dtype):
            dtype = torch.promote_types(dtype, term.dtype)
    return dtype


def literal(x: float) -> Term:
    if isinstance(x, bool):
        return Term(str(x).lower(), torch.bool, True, x)
    if isinstance(x, int):
        if not -(2**63) <= x < 2**63:
            raise Untraceable(f"{x} does not fit 64 bits")
        return Term(str(x) if x >= 0 else f"(~{~x})", torch.int64, x >= 0, x)
    if math.isnan(x):
        raise Untraceable("it computes with NaN")
    return Term(f"({x!r})", torch.float32, False, x)


class Script:
    """The declarations of a variant, and the statements of the function that is being traced."""

    def __init__(self, device: torch.device | None) -> None:
        self.declarations: list[str] = []
        self.inputs: dict[str, float | Tensor] = {}
        self.lines: list[str] = []
        self.device = device
        self._parameters = 0
        self._captured: dict[tuple[int, bool], tuple[Tensor, Term]] = {}
        self._differentiable = self._recording = False

    def begin(self, differentiable: bool) -> None:
        self.lines = []
        self._differentiable = differentiable
        self._recording = differentiable and torch.is_grad_enabled()

    def emit(self, text: str, dtype: torch.dtype, natural: bool = False) -> Term:
        """Values go in a table, since a Lua function has room for only 200 locals."""
        if self._recording and dtype.is_floating_point and not torch.is_grad_enabled():
            raise Untraceable("torch.no_grad() cannot stop a gradient within it")
        name = f"x[{len(self.lines) + 1}]"
        self.lines.append(f"{name} = {text}")
        return Term(name, dtype, natural)

    def wrapped(self, text: str, dtype: torch.dtype, natural: bool = False) -> Term:
        """As emit, for a result that may overflow a narrow integer."""
        if dtype.is_floating_point or dtype == torch.int64:
            return self.emit(text, dtype, natural)
        least, count = -torch.iinfo(dtype).min, 2 ** torch.iinfo(dtype).bits
        return self.emit(f"(({text}) + {least}) % {count} - {least}", dtype, least == 0)

    def numeric(self, x: Term) -> str:
        return f"where({x.text}, 1, 0)" if x.dtype == torch.bool else x.text

    def cast(self, x: Term, dtype: torch.dtype) -> Term:
        """Floats of every dtype are computed in 32 bits."""
        if dtype not in _STORED:
            raise Untraceable(f"a variant has no {dtype}")
        if x.dtype == dtype or _kind(x.dtype) == _kind(dtype) == 2:
            return Term(x.text, dtype, x.natural)
        if dtype == torch.bool:
            return self.emit(f"{x.text} ~= 0", dtype)
        if dtype.is_floating_point:
            return self.emit(f"{self.numeric(x)} * 1.0", dtype)
        if x.dtype.is_floating_point:
            return self.wrapped(f"where({x.text} < 0, ceil({x.text}), floor({x.text}))", dtype)
        if torch.promote_types(x.dtype, dtype) == dtype:
            return self.emit(self.numeric(x), dtype, x.natural)
        return self.wrapped(x.text, dtype)

    def index(self, tensor: Term, index: Term) -> Term:
        if not tensor.axes:
            raise Untraceable("it indexes a single value, or gives a tensor too many indices")
        if index.dtype not in (torch.int32, torch.int64):
            raise Untraceable(f"an index is {index.dtype}; it must be int32 or int64")
        i = index.text
        if not index.natural:  # PyTorch counts a negative index from the end
            i = f"where({i} < 0, {i} + #{tensor.text}, {i})"
        element = self.emit(f"{tensor.text}[{i}]", tensor.dtype, tensor.dtype == torch.uint8)
        return element._replace(axes=tensor.axes - 1)

    def _declare(self, kind: str, value: float | Tensor, arguments: str = "") -> str:
        name = f"captured_{len(self.inputs) + 1}"
        self.inputs[name] = value
        self.declarations.append(f'local {name} = {kind}("{name}"{arguments})\n')
        return name

    def _tensor(self, x: Tensor) -> Term:
        learned = self._differentiable and x.requires_grad
        key = id(x), learned
        if key not in self._captured:
            if x.dtype not in _STORED or x.dim() > 4:
                raise Untraceable(
                    f"it captures a tensor of {x.dtype} with {x.dim()} axes; "
                    "allowed: booleans, integers and floats, with up to 4"
                )
            bound = (x if learned else x.detach()).to(_STORED[x.dtype])
            if x.dim() == 0:
                bound = bound.to(device=self.device)[None]
            element = str(bound.dtype).removeprefix("torch.")
            options = ", { gradient = true }" * learned
            name = self._declare("tensor", bound, f', "{element}", {bound.dim()}{options}')
            text = name if x.dim() else f"{name}[0]"
            self._captured[key] = x, Term(text, x.dtype, axes=x.dim())  # x keeps its id its own
        return self._captured[key][1]

    def capture(self, x: object) -> Term:
        """A float is bound at launch, so that a new one needs no new kernel. An integer is not."""
        if isinstance(x, Tensor):
            return self._tensor(x)
        if isinstance(x, (int, numbers.Integral)):
            return literal(x if isinstance(x, bool) else int(x))
        if not isinstance(x, numbers.Real):
            raise Untraceable(f"a {type(x).__name__} stands where a number or a tensor must")
        if self._parameters == _MOST_PARAMETERS or not abs(float(x)) < _LARGEST_PARAMETER:
            return literal(float(x))
        self._parameters += 1
        return Term(self._declare("float", float(x)), torch.float32, False, float(x))
