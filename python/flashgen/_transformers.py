"""The attention and mask functions of attn_implementation="flashgen" in Hugging Face transformers.

transformers takes every name with "flash" in it for FlashAttention. So models' own code may hand
over what that understands, in place of a mask: cu_seq_lens, position_ids or sliding_window.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask
from transformers.utils.import_utils import is_tracing

from flashgen import _shims
from flashgen._attention import attention

NAME = "flashgen"

_SAME_DOCUMENT = """local document = tensor("document", "int32", 2)
function mask(b, h, q, k) return document[b][q] == document[b][k] end
"""
_REFUSED = ("head_mask", "indices", "block_indices", "cache", "output_attentions")

# Models that can run on FlashAttention pass their mask on unread, so it need not be a tensor.
_opaque_model_types: set[str] = set()


class Pattern(NamedTuple):
    """A mask in memory that grows with the length, not with its square."""

    causal: bool
    window: tuple[int, int] | None
    padding: Tensor | None  # [batch, keys]; true for a token
    documents: Tensor | None  # [batch, length]

    @property
    def ndim(self) -> int:
        """Tells transformers that this is a finished mask."""
        return 4


# ---- Masks ----


def _find_documents(sees: Callable[..., Tensor], batch: int, length: int, device: Any) -> Tensor:
    """A new one begins at each token that cannot see the one before it."""
    rows, places = torch.arange(batch, device=device)[:, None], torch.arange(length, device=device)
    joined = sees(rows, rows * 0, places[None], (places[None] - 1).clamp(min=0))
    return (~joined).cumsum(-1, dtype=torch.int32).expand(batch, length)


def _find_pattern(a: dict[str, Any]) -> Pattern | None:
    """None if only a full mask can say what the arguments of a mask function do."""
    queries, keys, padding = a["q_length"], a["kv_length"], a.get("attention_mask")
    config, size, first_key = a.get("config"), a.get("local_size"), a.get("kv_offset", 0)
    if getattr(config, "model_type", None) not in _opaque_model_types or a.get("use_vmap"):
        return None
    causal = "allow_is_bidirectional_skip" not in a
    if causal or size is not None:
        first_query = a.get("q_offset", 0)
        if isinstance(first_query, Tensor) or first_query + queries != first_key + keys:
            return None
        if size is not None and size == getattr(config, "attention_chunk_size", None):
            return None
    if padding is not None and padding.shape[-1] != first_key + keys:
        return None

    documents = None
    if not a.get("allow_is_causal_skip" if causal else "allow_is_bidirectional_skip", True):
        # Something is laid over the plain mask, and an intersection can only be the packing.
        sees = a["mask_function"]
        if not causal or sees.__name__ != "and_mask" or queries != keys or first_key != 0:
            return None
        documents = _find_documents(sees, a["batch_size"], keys, a.get("device"))
    if padding is not None:
        padding = padding[:, first_key:]
        padding = None if not is_tracing(padding) and padding.all() else padding
    window = None if size is None else (size - 1, 0) if causal else (size, size)
    return Pattern(causal, window, padding, documents)


def _mask(**arguments: Any) -> Pattern | Tensor | None:
    if isinstance(arguments.get("attention_mask"), Pattern):
        return arguments["attention_mask"]
    pattern = _find_pattern(arguments)
    if pattern is None:
        return sdpa_mask(**{**arguments, "allow_is_causal_skip": False})
    return None if all(part is None for part in pattern[1:]) else pattern


# ---- Attention ----


def _documents_at(position_ids: object, q: Tensor, k: Tensor) -> Tensor | None:
    """As for FlashAttention, a lone row is split wherever its positions start again."""
    length = q.shape[2]
    if not isinstance(position_ids, Tensor) or position_ids.shape != (1, length):
        return None
    if length != k.shape[2] or length == 1:
        return None
    starts = position_ids == position_ids.min()
    if not is_tracing(starts) and not starts[:, 1:].any():
        return None
    return starts.cumsum(-1, dtype=torch.int32)


def _read_pattern(pattern: Pattern, features: dict[str, Any]) -> None:
    features["window"] = pattern.window
    if pattern.padding is not None:
        features["mask"] = pattern.padding[:, None, None, :]
    if pattern.documents is not None:
        features.update(variant=_SAME_DOCUMENT, inputs={"document": pattern.documents})


def _read_full_mask(mask: Tensor, features: dict[str, Any]) -> None:
    if not mask.dtype.is_floating_point:
        features["mask"] = mask.bool()
    else:
        features["bias"] = mask if features["bias"] is None else mask + features["bias"]


def _attend_packed(
    q: Tensor, k: Tensor, v: Tensor, mask: Pattern | Tensor, **keywords: Any
) -> Tensor:
    if not isinstance(mask, Pattern) or mask.padding is not None or keywords["bias"] is not None:
        raise ValueError("cu_seq_lens_q does not work with an attention_mask or a position_bias")
    rows = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    o = attention(*rows, causal=mask.causal, window=mask.window, **keywords)
    return o.unflatten(0, (q.shape[0], q.shape[2]))


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Pattern | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    deterministic: bool | None = None,
    **others: Any,  # models pass on all the keywords of their own forward, too
) -> tuple[Tensor, None]:
    for name in _REFUSED:
        if others.get(name) is not None and others[name] is not False:
            raise ValueError(f'flashgen cannot honour {name}; use attn_implementation="eager"')
    q, k, v = query, key, value
    if q.dtype != v.dtype or k.dtype != v.dtype:  # norms and rotary tables may be in fp32
        q, k = q.to(v.dtype), k.to(v.dtype)
    features = {
        "dropout": dropout or None,
        "softcap": softcap,
        "sinks": s_aux,
        "bias": position_bias,
    }

    mask = attention_mask
    if mask is None or (isinstance(mask, Tensor) and mask.dim() == 2):
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
        window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
        mask = Pattern(causal, window, None if mask is None else mask.bool(), None)
    for_q, for_k = others.get("cu_seq_lens_q"), others.get("cu_seq_lens_k")
    if for_q is not None or for_k is not None:
        features.update(cu_seqlens_q=for_q, cu_seqlens_k=for_k, deterministic=deterministic)
        return _attend_packed(q, k, v, mask, scale=scaling, **features), None

    if isinstance(mask, Pattern):
        if mask.padding is None and mask.documents is None and q.shape[0] == 1:
            mask = mask._replace(documents=_documents_at(others.get("position_ids"), q, k))
        _read_pattern(mask, features)
    else:
        _read_full_mask(mask, features)
    causal = isinstance(mask, Pattern) and mask.causal
    o = _shims.attend(q, k, v, causal, scaling, features, bool(deterministic), heads_first=True)
    return o.transpose(1, 2), None


# ---- Registration ----


def _admit(model: PreTrainedModel) -> str:
    if not model._can_set_attn_implementation():
        raise ValueError(
            f"{type(model).__name__} does not use AttentionInterface, so it cannot run on flashgen"
        )
    if model._supports_flash_attn:
        _opaque_model_types.add(model.config.model_type)
    return NAME


@functools.cache
def register() -> None:
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _mask)
    check = PreTrainedModel._check_and_adjust_attn_implementation

    # Left alone, this would look for "flashgen" among the kernels of the model hub.
    @functools.wraps(check)
    def check_others(self: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> Any:
        if attn_implementation == NAME:
            return _admit(self)
        return check(self, attn_implementation, *args, **kwargs)

    PreTrainedModel._check_and_adjust_attn_implementation = check_others
