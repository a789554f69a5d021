"""The values that a mod is given in place of tensors, and the PyTorch operations that they take.

Each operation has PyTorch's name and parameters. What is not listed here is refused.
"""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from flashgen._mod_script import Script, Term, Untraceable, literal, promote

# Each takes the script, and then terms where PyTorch takes tensors or numbers.
Operation = Callable[..., Term]


def _real(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.float32


def _arithmetic(form: str, of_booleans: str = "", grows: bool = False) -> Operation:
    """`grows`: the result may overflow."""

    def operation(s: Script, input: Term, other: Term) -> Term:
        dtype, natural = promote(input, other), input.natural and other.natural
        natural = natural and not any(sign in form for sign in ("-", "<<"))
        if dtype == torch.bool:
            if not of_booleans:
                raise Untraceable(f"`{form.format('a', 'b')}` takes no two booleans")
            return s.emit(of_booleans.format(input.text, other.text), dtype)
        text = form.format(s.numeric(input), s.numeric(other))
        return (s.wrapped if grows else s.emit)(text, dtype, natural)

    return operation


def _bitwise(form: str, of_booleans: str = "", grows: bool = False) -> Operation:
    combine = _arithmetic(form, of_booleans, grows)

    def operation(s: Script, input: Term, other: Term) -> Term:
        if promote(input, other).is_floating_point:
            raise Untraceable("a bit operation is given a float; mind that & binds tighter than <")
        return combine(s, input, other)

    return operation


def _comparison(sign: str) -> Operation:
    return lambda s, input, other: s.emit(
        f"{s.numeric(input)} {sign} {s.numeric(other)}", torch.bool
    )


def _logical(word: str) -> Operation:
    return lambda s, input, other: s.emit(
        f"{s.cast(input, torch.bool).text} {word} {s.cast(other, torch.bool).text}", torch.bool
    )


def _function(form: str) -> Operation:
    return lambda s, input: s.emit(form.format(s.numeric(input)), _real(input.dtype))


def _rounding(form: str) -> Operation:
    """Lua's own floor would saturate."""
    return lambda s, input: (
        s.emit(form.format(input.text), input.dtype) if input.dtype.is_floating_point else input
    )


def _filled(value: int) -> Operation:
    return lambda s, input, *, dtype=None: _full(s, input, literal(value), dtype=dtype)


def _full(s: Script, input: Term, fill_value: Term, *, dtype: torch.dtype | None = None) -> Term:
    return s.cast(fill_value, dtype or input.dtype)


_floor_divide = _arithmetic("{} // {}")
_minimum = _arithmetic("min({}, {})", "{} and {}")
_maximum = _arithmetic("max({}, {})", "{} or {}")
_shift_left = _bitwise("where({1} < 0, 0, {0} << {1})", grows=True)
_shift_sign = _bitwise("where({0} < 0, ~(~{0} >> {1}), {0} >> {1})")  # Lua's brings in zeros


def _divide(s: Script, input: Term, other: Term, *, rounding_mode: str | None = None) -> Term:
    a, b, dtype = s.numeric(input), s.numeric(other), promote(input, other)
    if rounding_mode is None:
        return s.emit(f"{a} / {b}", _real(dtype))
    if rounding_mode == "floor":
        return _floor_divide(s, input, other)
    if rounding_mode != "trunc":
        raise Untraceable(f"rounding_mode is {rounding_mode!r}")
    return s.emit(f"where(({a} < 0) == ({b} < 0), {a} // {b}, -(-{a} // {b}))", dtype)


def _fmod(s: Script, input: Term, other: Term) -> Term:
    whole = _divide(s, input, other, rounding_mode="trunc")
    return s.emit(f"{s.numeric(input)} - {whole.text} * {s.numeric(other)}", whole.dtype)


def _power(s: Script, input: Term, exponent: Term) -> Term:
    dtype, n = promote(input, exponent), exponent.number
    if dtype.is_floating_point:  # a variant has cheaper and more exact forms for some constants
        text = literal(n).text if n is not None and n in (0.5, 1, 2, 3, 4) else s.numeric(exponent)
        return s.emit(f"{s.numeric(input)} ^ {text}", dtype)
    if input.number == 2:
        return _shift_left(s, literal(1), exponent)
    if n is None or not 0 <= n <= 8:
        raise Untraceable("of integer powers it takes 2 ** n, and n ** 0 to n ** 8; use a float")
    return s.wrapped(" * ".join([s.numeric(input)] * int(n)) or "1", dtype)


def _where(s: Script, condition: Term, input: Term, other: Term) -> Term:
    if condition.dtype != torch.bool:
        raise Untraceable(f"the condition of torch.where is {condition.dtype}, not a boolean")
    dtype = promote(input, other)
    a, b = (x.text if dtype == torch.bool else s.numeric(x) for x in (input, other))
    return s.emit(f"where({condition.text}, {a}, {b})", dtype, input.natural and other.natural)


def _clamp(s: Script, input: Term, min: Term | None = None, max: Term | None = None) -> Term:
    natural = (input.natural or (min is not None and min.natural)) and (max is None or max.natural)
    input = input if min is None else _maximum(s, input, min)
    return (input if max is None else _minimum(s, input, max))._replace(natural=natural)


def _invert(s: Script, input: Term) -> Term:
    if input.dtype.is_floating_point:
        raise Untraceable("~ is given a float")
    if input.dtype == torch.bool:
        return s.emit(f"not {input.text}", torch.bool)
    return s.wrapped(f"~{input.text}", input.dtype)


def _signed(form: str, natural: bool = False) -> Operation:
    def operation(s: Script, input: Term) -> Term:
        if input.dtype == torch.bool:
            raise Untraceable(f"`{form.format('a')}` takes no boolean")
        return s.wrapped(form.format(input.text), input.dtype, natural)

    return operation


def _shift_right(s: Script, input: Term, other: Term) -> Term:
    if not other.natural:  # Lua would shift the other way
        other = _where(s, s.emit(f"{s.numeric(other)} < 0", torch.bool), literal(64), other)
    return _shift_sign(s, input, other)


_OPERATIONS: dict[str, Operation] = {
    "add __add__": _arithmetic("{} + {}", "{} or {}", grows=True),
    "sub subtract __sub__": _arithmetic("{} - {}", grows=True),
    "mul multiply __mul__": _arithmetic("{} * {}", "{} and {}", grows=True),
    "div divide true_divide __truediv__": _divide,
    "floor_divide __floordiv__": _floor_divide,
    "remainder __mod__": _arithmetic("{} % {}"),
    "fmod": _fmod,
    "pow __pow__": _power,
    "square": lambda s, input: _power(s, input, literal(2)),
    "neg negative __neg__": _signed("-{}"),
    "abs absolute __abs__": _signed("abs({})", natural=True),
    "sign": _signed("where({0} < 0, -1, where({0} > 0, 1, 0))"),
    "relu": _signed("max(0, {})", natural=True),  # in this order its slope at 0 is 0
    "minimum min": _minimum,
    "maximum max": _maximum,
    "clamp clip": _clamp,
    "clamp_min": lambda s, input, min: _clamp(s, input, min),
    "clamp_max": lambda s, input, max: _clamp(s, input, None, max),
    "where": _where,
    "masked_fill": lambda s, input, mask, value: _where(s, mask, s.cast(value, input.dtype), input),
    "bitwise_and __and__": _bitwise("{} & {}", "{} and {}"),
    "bitwise_or __or__": _bitwise("{} | {}", "{} or {}"),
    "bitwise_xor __xor__": _bitwise("{} ~ {}", "{} ~= {}"),
    "bitwise_not __invert__": _invert,
    "bitwise_left_shift __lshift__": _shift_left,
    "bitwise_right_shift __rshift__": _shift_right,
    "logical_and": _logical("and"),
    "logical_or": _logical("or"),
    "logical_xor": _logical("~="),
    "logical_not": lambda s, input: _invert(s, s.cast(input, torch.bool)),
    "lt less __lt__": _comparison("<"),
    "le less_equal __le__": _comparison("<="),
    "gt greater __gt__": _comparison(">"),
    "ge greater_equal __ge__": _comparison(">="),
    "eq __eq__": _comparison("=="),
    "ne not_equal __ne__": _comparison("~="),
    "floor": _rounding("{} // 1"),
    "ceil": _rounding("-(-{} // 1)"),
    "trunc": _rounding("where({0} < 0, -(-{0} // 1), {0} // 1)"),
    "round": _rounding("where(abs({0}) < 2 ^ 23, round({0}), {0})"),
    **{
        name: _function(name + "({})")
        for name in "exp exp2 log log2 log1p sqrt tanh sin cos atan erf sigmoid".split()
    },
    "logsigmoid": _function("logsigmoid({})"),
    "softplus": _function("softplus({})"),
    "arctan": _function("atan({})"),
    "log10": _function(f"log({{}}) * {1 / math.log(10)}"),
    "rsqrt": _function("1 / sqrt({})"),
    "reciprocal": _function("1 / {}"),
    "zeros_like": _filled(0),
    "ones_like": _filled(1),
    "full_like": _full,
}
_BY_NAME = {name: operation for names, operation in _OPERATIONS.items() for name in names.split()}

# By identity, since a custom operator may have any name.
_BY_FUNCTION = {
    getattr(owner, name): name
    for owner in (torch, Tensor, torch.special, torch.nn.functional)
    for name in _BY_NAME
    if hasattr(owner, name)
}
_CASTS = {
    **{"bool": torch.bool, "int": torch.int32, "long": torch.int64, "half": torch.float16},
    **{"bfloat16": torch.bfloat16, "float": torch.float32, "double": torch.float64},
}


def _refusal(why: str) -> Callable[..., NoReturn]:
    def refuse(*_: object) -> NoReturn:
        raise Untraceable(why)

    return refuse


class Traced:
    """Stands for a tensor without axes, or for a captured one that has some of its indices."""

    __array_ufunc__ = None  # NumPy's numbers then leave their operators to this class

    def __init__(self, script: Script, term: Term) -> None:
        self._script, self._term, self._lines = script, term, script.lines

    @staticmethod
    def term_of(script: Script, x: object, axes: bool = False) -> Term:
        if type(x) is Traced and x._lines is not script.lines:
            raise Untraceable("it uses a value that an earlier call of a mod has kept")
        if type(x) is not Traced and isinstance(x, Tensor) and not axes and x.numel() == 1:
            x = x.reshape(()) if x.dim() else x
        term = x._term if type(x) is Traced else script.capture(x)
        if term.axes and not axes:
            raise Untraceable("it computes with a whole tensor; give each of its axes an index")
        return term

    def _apply(self, name: str, *args: Any, **kwargs: Any) -> Traced:
        def convert(x: Any) -> Any:
            plain = x is None or type(x) in (str, torch.dtype)
            return x if plain else Traced.term_of(self._script, x)

        terms, named = [convert(x) for x in args], {key: convert(x) for key, x in kwargs.items()}
        try:
            return Traced(self._script, _BY_NAME[name](self._script, *terms, **named))
        except (TypeError, AttributeError) as error:
            own = list(inspect.signature(_BY_NAME[name]).parameters)[1:]
            raise Untraceable(f"{name} takes only ({', '.join(own)}) here") from error

    def _indexed(self, tensor: object, indices: Any) -> Traced:
        term = Traced.term_of(self._script, tensor, axes=True)
        for index in indices if type(indices) is tuple else (indices,):
            term = self._script.index(term, Traced.term_of(self._script, index))
        return Traced(self._script, term)

    def __getitem__(self, indices: Any) -> Traced:
        return self._indexed(self, indices)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Traced:
        kwargs = dict(kwargs or {})
        given = [*args, *kwargs.values()]
        given += [part for x in given if type(x) in (tuple, list) for part in x]
        self = next(x for x in given if type(x) is Traced)
        if function is Tensor.__getitem__:
            return self._indexed(*args)
        if function is Tensor.where:
            args = (args[1], args[0], *args[2:])
        if function not in _BY_FUNCTION:
            name = torch.overrides.resolve_name(function) or function
            raise Untraceable(f"flashgen has no {name}")
        if not kwargs.get("inplace", True):
            del kwargs["inplace"]
        return self._apply(_BY_FUNCTION[function], *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _CASTS:
            return lambda: self.to(_CASTS[name])
        if name not in _BY_NAME or not hasattr(Tensor, name):
            raise Untraceable(f"flashgen has no Tensor.{name}")
        return lambda *args, **kwargs: self._apply(name, self, *args, **kwargs)

    @property
    def dtype(self) -> torch.dtype:
        return self._term.dtype

    @property
    def device(self) -> torch.device | None:
        return self._script.device

    def to(self, dtype: torch.dtype) -> Traced:
        if not isinstance(dtype, torch.dtype):
            raise Untraceable("Tensor.to takes only a dtype here")
        term = Traced.term_of(self._script, self)
        return self if dtype == term.dtype else Traced(self._script, self._script.cast(term, dtype))

    def where(self, condition: object, other: object) -> Traced:
        return self._apply("where", condition, self, other)

    def new_full(self, size: Any, fill_value: float, *, dtype: torch.dtype | None = None) -> Traced:
        if size not in ((), []):
            raise Untraceable(f"it makes a tensor of the shape {size}; only () is possible")
        return self._apply("full_like", self, fill_value, dtype=dtype)

    def new_zeros(self, size: Any, *, dtype: torch.dtype | None = None) -> Traced:
        return self.new_full(size, False, dtype=dtype)

    def new_ones(self, size: Any, *, dtype: torch.dtype | None = None) -> Traced:
        return self.new_full(size, True, dtype=dtype)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """An autograd.Function asks whether its arguments are tensors, and leaves no other trace.

        Its forward would be traced, and its backward silently replaced.
        """
        if sys._getframe(1).f_globals.get("__name__") == "torch.autograd.function":
            raise Untraceable("flashgen cannot follow a torch.autograd.Function")
        return Traced

    __bool__ = _refusal(
        "Python's `if`, `and`, `or`, `not`, min() and max() cannot decide on a traced value; "
        "write torch.where, &, |, ~, torch.minimum or torch.maximum"
    )
    __int__ = __float__ = __index__ = __iter__ = __hash__ = _refusal(
        "a traced value is no Python number, as int(), float(), range(), `math` or the index of a "
        "list or dict need; use PyTorch's functions, and index a tensor"
    )


def _add_operators(name: str) -> None:
    def in_place(self: Traced, other: object) -> Traced:
        """Every name for the value sees the change, as with a tensor."""
        result = self._apply(name, self, other)
        if not torch.can_cast(result.dtype, self.dtype):
            raise Untraceable(f"a result of {result.dtype} cannot be stored in {self.dtype}")
        self._term = result.to(self.dtype)._term
        return self

    setattr(Traced, name, lambda self, *other: self._apply(name, self, *other))
    if hasattr(Tensor, f"__i{name[2:]}") and name != "__invert__":
        setattr(Traced, f"__r{name[2:]}", lambda self, other: self._apply(name, other, self))
        setattr(Traced, f"__i{name[2:]}", in_place)


for _name in _BY_NAME:
    if _name.startswith("__"):
        _add_operators(_name)
