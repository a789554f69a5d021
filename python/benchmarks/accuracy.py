"""The error of O and the gradients against float64, at the shape of headline.py."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import bench
import headline
import precompile
import torch
from results import Row
from torch import Tensor

from flashgen import _native

DTYPES = {"bf16": (torch.bfloat16, _native.BF16), "fp16": (torch.float16, _native.F16)}


def kernels() -> list[precompile.Kernel]:
    return [
        headline.CELL.kernel(dtype=dtype, pass_=which, deterministic=deterministic)
        for _, dtype in DTYPES.values()
        for which in (_native.FORWARD, _native.BACKWARD)
        for deterministic in (False, True)
    ]


def with_gradients(attend: bench.Attention, tensors: list[Tensor]) -> list[Tensor]:
    inputs = [x.detach().requires_grad_() for x in tensors[:3]]
    o = attend(*inputs)
    return [o.detach(), *torch.autograd.grad(o, inputs, tensors[3])]


def exact(tensors: list[Tensor]) -> list[Tensor]:
    """A sequence at a time, for the sake of memory."""
    sequences = zip(*(x.double().transpose(1, 2) for x in tensors), strict=True)
    parts = [with_gradients(headline.unfused, list(sequence)) for sequence in sequences]
    return [torch.stack(part).transpose(1, 2) for part in zip(*parts, strict=True)]


def run_suite() -> Iterator[Row]:
    print("\nrelative L2 error")
    for name, (dtype, _) in DTYPES.items():
        cell = dataclasses.replace(headline.CELL, dtype=dtype)
        x = cell.tensors()
        wanted = exact(x)
        for deterministic in (False, True):
            got = with_gradients(bench.ours(cell, deterministic=deterministic), x)
            errors = {
                tensor: float((a - b).norm() / b.norm())
                for tensor, a, b in zip(("O", "dQ", "dK", "dV"), got, wanted, strict=True)
            }
            print(f"{name} deterministic={deterministic:d}", *(f"{e:.2e}" for e in errors.values()))
            yield Row("error", {"dtype": name, "deterministic": deterministic}, errors=errors)
