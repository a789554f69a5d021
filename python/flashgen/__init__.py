"""Exact attention on PyTorch tensors, with kernels generated and compiled on first use."""

import importlib
import sys
from typing import TYPE_CHECKING

from flashgen._native import Error
from flashgen._tuning import TuningResult, tune

if TYPE_CHECKING:
    from flashgen._attention import attention, tile_map
    from flashgen._sdpa import scaled_dot_product_attention
    from flashgen._serving import append, attention_with_cache, merge

__all__ = [
    "Error",
    "TuningResult",
    "append",
    "attention",
    "attention_with_cache",
    "merge",
    "register_transformers",
    "scaled_dot_product_attention",
    "tile_map",
    "tune",
]

_NEED_TORCH = {
    "attention": "_attention",
    "tile_map": "_attention",
    "append": "_serving",
    "attention_with_cache": "_serving",
    "merge": "_serving",
    "scaled_dot_product_attention": "_sdpa",
}


def register_transformers() -> None:
    """Makes attn_implementation="flashgen" known to Hugging Face transformers."""
    from flashgen._transformers import register

    register()


def _load() -> None:
    for name, module in _NEED_TORCH.items():
        globals()[name] = getattr(importlib.import_module(f"flashgen.{module}"), name)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Imports PyTorch only for what needs it."""
        if name not in _NEED_TORCH:
            raise AttributeError(f"module 'flashgen' has no attribute '{name}'")
        _load()
        return globals()[name]


if "torch" in sys.modules:
    _load()
