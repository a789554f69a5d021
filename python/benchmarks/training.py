"""Trains GPT-2 (124M) twice from the same weights, on flashgen and on PyTorch's own attention.

The text is the source of Python's standard library. The two runs take turns, ten steps at a time.
"""

from __future__ import annotations

import argparse
import collections
import copy
import re
import statistics
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path

import precompile
import torch
from results import Row
from torch import Tensor

import flashgen
from flashgen import _native

STEPS, BATCH, LENGTH = 200, 8, 1024
TURN, WARM_UP = 10, 30


def read_tokens(words: int) -> Tensor:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    pieces = re.findall(rb"\w+|\s+|.", b"".join(path.read_bytes() for path in files))
    common = collections.Counter(pieces).most_common(words - 1)
    numbers = {piece: number for number, (piece, _) in enumerate(common, 1)}
    return torch.tensor([numbers.get(piece, 0) for piece in pieces], device="cuda")


class Run:
    def __init__(self, model: torch.nn.Module, attention: str) -> None:
        self.model = copy.deepcopy(model)
        self.model.set_attn_implementation(attention)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 3e-4, (0.9, 0.95), fused=True)
        self.schedule = torch.optim.lr_scheduler.LinearLR(self.optimizer, 0.03, total_iters=WARM_UP)
        self.losses: list[float] = []  # the mean of each turn
        self.seconds: list[float] = []

    def step(self, ids: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            loss = self.model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()
        return loss.detach()

    def take_turn(self, batches: Tensor) -> None:
        start = time.perf_counter()
        self.losses.append(float(torch.stack([self.step(ids) for ids in batches]).mean()))
        self.seconds.append(time.perf_counter() - start)


def kernels() -> list[precompile.Kernel]:
    passes = _native.FORWARD, _native.BACKWARD
    return [precompile.kernel(BATCH, 12, LENGTH, 64, pass_=which, causal=True) for which in passes]


def run_suite(steps: int = STEPS, batch: int = BATCH, length: int = LENGTH) -> Iterator[Row]:
    from transformers import GPT2Config, GPT2LMHeadModel  # which the other suites do not need

    flashgen.register_transformers()
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=50304,
        n_positions=length,
        activation_function="gelu_pytorch_tanh",
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
    )
    with torch.device("cuda"):
        model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    ours, theirs = Run(model, "flashgen"), Run(model, "sdpa")
    windows = read_tokens(config.vocab_size).unfold(0, length, 1)

    print(f"{torch.cuda.get_device_name()}, {batch} x {length} tokens a step")
    print("step  flashgen   PyTorch")
    for turn in range(steps // TURN):
        batches = windows[torch.randint(len(windows), (TURN, batch))]
        for run in (ours, theirs) if turn % 2 else (theirs, ours):
            run.take_turn(batches)
        print(f"{(turn + 1) * TURN:4}{ours.losses[-1]:10.4f}{theirs.losses[-1]:10.4f}", flush=True)

    gap = max(abs(x / y - 1) for x, y in zip(ours.losses, theirs.losses, strict=True))
    print(f"The losses differ by at most {gap:.3%}.")
    times = {}
    for name, run in (("flashgen", ours), ("PyTorch", theirs)):
        times[name] = statistics.median(run.seconds[1:]) / TURN * 1e6
        print(f"{name}: {batch * length / times[name] * 1e6:,.0f} tokens a second")
    yield Row("step", {"steps": steps, "batch": batch, "n": length}, times, errors={"loss": gap})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--batch", type=int, default=BATCH)
    parser.add_argument("--length", type=int, default=LENGTH)
    a = parser.parse_args()
    if a.steps < 2 * TURN:
        parser.error(f"--steps must be at least {2 * TURN}, since the first turn is not timed")
    list(run_suite(a.steps, a.batch, a.length))


if __name__ == "__main__":
    main()
