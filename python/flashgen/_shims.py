"""What the stand-ins for other libraries' functions share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flashgen._attention import attention, autocast
from flashgen._call import MOST_DECODE_QUERIES
from flashgen._serving import attention_with_cache


def attend(q: Tensor, k: Tensor, v: Tensor, deterministic: bool = False, **keywords: Any) -> Any:
    """Dense attention, by the decode kernel where the call looks like a step of generation."""
    if (
        not torch.is_grad_enabled()
        and not keywords.get("dropout")
        and q.dim() == k.dim() == 4
        and q.shape[0] == k.shape[0]
        and q.shape[1] <= MOST_DECODE_QUERIES < k.shape[1]
    ):
        t = {"k": k, "v": v}
        autocast(t, "k", "v")
        return attention_with_cache(q, t["k"], t["v"], **keywords)
    return attention(q, k, v, deterministic=deterministic, **keywords)
