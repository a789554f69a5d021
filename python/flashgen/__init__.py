"""Exact attention on PyTorch tensors, with kernels generated and compiled on first use."""

from typing import TYPE_CHECKING

from flashgen._native import Error
from flashgen._tuning import TuningResult, tune

if TYPE_CHECKING:
    from flashgen._attention import attention

__all__ = ["Error", "TuningResult", "attention", "tune"]


def __getattr__(name: str) -> object:
    """Imports PyTorch only for what needs it."""
    if name != "attention":
        raise AttributeError(f"module 'flashgen' has no attribute '{name}'")
    from flashgen._attention import attention

    globals()[name] = attention
    return attention
