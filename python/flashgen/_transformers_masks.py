"""The mask that transformers builds for eager attention, in a form that the kernels take.

transformers composes a mask function from a few terms. Where each of them is one that a kernel has,
the mask is never built. Otherwise transformers evaluates the function itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

MaskFunction = Callable[..., Any]

# The functions of masking_utils whose results find_pattern can read.
MAKERS = (
    "and_masks",
    "sliding_window_overlay",
    "sliding_window_bidirectional_overlay",
    "chunked_overlay",
    "packed_sequence_mask_function",
)

# Models written for FlashAttention or FlexAttention do not count on a mask being a tensor.
lazy_model_types: set[str] = set()

# These call logical_not on their mask. That inverts eager's, so they get the booleans of "sdpa".
_BOOLEAN_MODEL_TYPES = ("gemma4_audio", "nemotron_asr_streaming_encoder")


class Pattern(NamedTuple):
    """A query sees the keys that every part allows. The last query stands at the last key."""

    causal: bool = False
    window: tuple[int, int] | None = None
    documents: Tensor | None = None  # int32 [batch, keys]
    allowed: Tensor | None = None  # booleans that broadcast to [batch, 1, queries, keys]
    blind: bool = False  # some query may see no key

    def evaluate(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """Booleans that broadcast to [batch, 1, queries, keys]."""
        places = torch.arange(keys - queries, keys, device=device)
        behind = places[:, None] - torch.arange(keys, device=device)
        seen = (behind >= 0) | (not self.causal)
        if self.window is not None:
            seen = seen & (behind <= self.window[0]) & (-behind <= self.window[1])
        if self.documents is not None:
            seen = seen & (self.documents[:, None, places, None] == self.documents[:, None, None])
        return seen if self.allowed is None else seen & self.allowed

    def to(self, device: torch.device) -> Pattern:
        documents = None if self.documents is None else self.documents.to(device)
        allowed = None if self.allowed is None else self.allowed.to(device)
        return Pattern(self.causal, self.window, documents, allowed, self.blind)


class LazyMask:
    """Stands for eager attention's additive mask, and builds it only if a model looks inside."""

    ndim = 4

    def __init__(
        self, pattern: Pattern, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.pattern, self.shape, self.dtype, self.device = pattern, shape, dtype, device
        self.built: Tensor | None = None  # the model may write to it, so it outranks the pattern

    def tensor(self) -> Tensor:
        if self.built is None:
            seen = self.pattern.evaluate(self.shape[2], self.shape[3], self.device)
            zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            self.built = zeros.masked_fill_(~seen, torch.finfo(self.dtype).min)
        return self.built

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> LazyMask | Tensor:
        """A model that is spread over devices moves its mask for each layer."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if self.built is not None or target.dtype != self.dtype:
            return self.tensor().to(*args, **kwargs)
        if target.device == self.device:
            return self
        return LazyMask(self.pattern.to(target.device), self.shape, self.dtype, target.device)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        keywords = {name: _build(x) for name, x in (kwargs or {}).items()}
        return function(*_build(args), **keywords)


def _build(x: Any) -> Any:
    if type(x) in (tuple, list):
        return type(x)([_build(part) for part in x])
    return x.tensor() if isinstance(x, LazyMask) else x


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.tensor(), name)(*_build(others))


# Python looks these up on the class, past __getattr__.
for _name in (
    *("getitem", "setitem", "neg", "eq", "ne", "lt", "le", "gt", "ge"),
    *("add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul", "truediv", "itruediv"),
):
    setattr(LazyMask, f"__{_name}__", _operator(f"__{_name}__"))


# ---- Reading a mask function ----


def labelling(make: Callable[..., MaskFunction]) -> Callable[..., MaskFunction]:
    """Has one of MAKERS note how it made each result, as torch.compile cannot read a closure."""
    name = make.__name__

    @functools.wraps(make)
    def make_and_label(*args: Any, **kwargs: Any) -> MaskFunction:
        function: Any = make(*args, **kwargs)
        if not kwargs:
            function.flashgen_term = (name, args)
        return function  # type: ignore[no-any-return]

    return make_and_label


def _terms(function: MaskFunction) -> list[tuple[str, Any]]:
    """The names and arguments of the terms whose intersection it is."""
    if function is masking_utils.bidirectional_mask_function:
        return []
    if function is masking_utils.causal_mask_function:
        return [("causal", ())]
    name, args = getattr(function, "flashgen_term", ("unknown", ()))
    if name == "and_masks":
        return [term for part in args for term in _terms(part)]
    return [(name, args)]


def find_pattern(function: MaskFunction, a: dict[str, Any]) -> Pattern | None:
    """None unless the function is known to equal one. `a` has the arguments of build_mask."""
    listed = _terms(function)
    if not listed:
        return Pattern()
    queries, keys = a["q_length"], a["kv_length"]
    first_query, first_key = a.get("q_offset", 0), a.get("kv_offset", 0)
    if isinstance(first_query, Tensor) or not 0 <= first_query - first_key == keys - queries:
        return None
    terms = dict(listed)
    if len(terms) != len(listed):
        return None

    causal, window, documents = terms.pop("causal", None) is not None, None, None
    if causal and "sliding_window_overlay" in terms:
        window = (terms.pop("sliding_window_overlay")[0] - 1, 0)
    elif "sliding_window_bidirectional_overlay" in terms:
        window = terms.pop("sliding_window_bidirectional_overlay") * 2
    if "packed_sequence_mask_function" in terms:
        (numbers,) = terms.pop("packed_sequence_mask_function")
        documents = numbers[: a["batch_size"], first_key : first_key + keys].int()
    elif "chunked_overlay" in terms:
        size, starts = terms.pop("chunked_overlay")
        places = torch.arange(first_key, first_key + keys, device=starts.device)
        documents = ((places - starts[:, None]) // size).int()
    if terms or (window is not None and window[0] < 0):
        return None
    return Pattern(causal, window, documents)


def _find_padding(a: dict[str, Any]) -> Tensor | None:
    keys, first_key = a["kv_length"], a.get("kv_offset", 0)
    real = masking_utils.prepare_padding_mask(a.get("attention_mask"), keys, first_key)
    if real is None:
        return None
    real = real[: a["batch_size"], None, None, first_key : first_key + keys].bool()
    return None if not is_tracing(real) and real.all() else real


def _may_be_blind(pattern: Pattern, queries: int) -> bool:
    """A lone query is a step of generation, and sees itself."""
    allowed = pattern.allowed
    if allowed is None or queries == 1:
        return False
    if is_tracing(allowed):
        return True
    first = allowed.shape[-1] - queries
    if pattern.window is not None or pattern.documents is not None:
        return not allowed[..., first:].all()
    return not (allowed[..., : first + 1] if pattern.causal else allowed).any(-1).all()


def build_mask(**a: Any) -> LazyMask | Tensor | None:
    """What masking_utils.eager_mask returns for these arguments, or a LazyMask of it."""
    given = a.get("attention_mask")
    if isinstance(given, LazyMask):  # transformers passes on a finished mask only if it is a tensor
        return given
    model_type = getattr(a.get("config"), "model_type", None)
    if model_type in _BOOLEAN_MODEL_TYPES:
        return masking_utils.sdpa_mask(**a)
    if model_type not in lazy_model_types:
        return masking_utils.eager_mask(**a)

    pattern = None
    if (given is None or given.ndim == 2) and not isinstance(a.get("kv_offset"), Tensor):
        pattern = find_pattern(a.get("mask_function", masking_utils.causal_mask_function), a)
    if pattern is None:
        allowed = masking_utils.sdpa_mask(**{**a, "allow_is_causal_skip": False})
        if allowed is None:
            return None
        pattern = Pattern(allowed=allowed)
    else:
        pattern = Pattern(*pattern[:3], _find_padding(a))
        if a.get("allow_is_bidirectional_skip") and pattern.allowed is None:
            size = a.get("local_size")
            if size is None or (not is_tracing() and a["kv_length"] < size):
                return None
    pattern = Pattern(*pattern[:4], _may_be_blind(pattern, a["q_length"]))
    shape = torch.Size((a["batch_size"], 1, a["q_length"], a["kv_length"]))
    device = torch.device(a.get("device", "cpu"))
    return LazyMask(pattern, shape, a.get("dtype", torch.float32), device)
