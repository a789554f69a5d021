"""Where tensors must be, and PyTorch's stream and memory there.

Each public function of PyTorch's for these costs about as much as a launch. So they only stand in
where a version lacks the private one that its own compiled code calls.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

import torch
from torch import Tensor

TYPE = "cuda" if os.environ.get("FLASHGEN_EMULATOR", "") in ("", "0") else "cpu"


def _public_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


def public_empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=TYPE)


def no_stream(index: int) -> int:
    """The emulator runs each call at once."""
    return 0


stream = (
    getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream) if TYPE == "cuda" else no_stream
)

# On the current device.
empty = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", public_empty)
