"""Exact attention on PyTorch tensors, with kernels generated and compiled on first use."""

from flashgen._attention import attention
from flashgen._native import Error

__all__ = ["Error", "attention"]
