"""A call's dropout seed. It is drawn on the device, so that each replay of a graph draws anew."""

from __future__ import annotations

import torch
import torch._functorch.config
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_OPERATOR = "flashgen::dropout_seed"


def _draw(device: torch.device) -> Tensor:
    return torch.randint(2**62, (1,), device=device)


torch.library.define(_OPERATOR, "(Tensor like) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
torch.library.impl(_OPERATOR, "default", lambda like: _draw(like.device))
torch.library.register_fake(_OPERATOR, lambda like: torch.empty_like(like))


def _draw_as_operator(device: torch.device) -> Tensor:
    """Each call has an argument of its own, or the compiler would merge them."""
    return torch.ops.flashgen.dropout_seed(torch.empty(1, dtype=torch.int64, device=device))


def seed(device: torch.device) -> Tensor:
    config = torch._functorch.config
    if torch.compiler.is_compiling() and (
        config.activation_memory_budget < 1 or config.aggressive_recomputation
    ):
        # The compiler may draw again in backward. It restores the generator for that only within a
        # checkpoint, and not for randint, which Inductor replaces with its own.
        return checkpoint(_draw_as_operator, device, use_reentrant=False)
    return _draw(device)
