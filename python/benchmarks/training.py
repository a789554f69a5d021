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
from pathlib import Path

import torch
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel

import flashgen

TURN, WARM_UP = 10, 30


def read_tokens(words: int) -> Tensor:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    pieces = re.findall(rb"\w+|\s+|.", b"".join(path.read_bytes() for path in files))
    common = collections.Counter(pieces).most_common(words - 1)
    numbers = {piece: number for number, (piece, _) in enumerate(common, 1)}
    return torch.tensor([numbers.get(piece, 0) for piece in pieces], device="cuda")


class Run:
    def __init__(self, model: GPT2LMHeadModel, attention: str) -> None:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=1024)
    a = parser.parse_args()
    if a.steps < 2 * TURN:
        parser.error(f"--steps must be at least {2 * TURN}, since the first turn is not timed")

    flashgen.register_transformers()
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=50304,
        n_positions=a.length,
        activation_function="gelu_pytorch_tanh",
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
    )
    with torch.device("cuda"):
        model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    ours, theirs = Run(model, "flashgen"), Run(model, "sdpa")
    windows = read_tokens(config.vocab_size).unfold(0, a.length, 1)

    print(f"{torch.cuda.get_device_name()}, {a.batch} x {a.length} tokens a step")
    print("step  flashgen   PyTorch")
    for turn in range(a.steps // TURN):
        batches = windows[torch.randint(len(windows), (TURN, a.batch))]
        for run in (ours, theirs) if turn % 2 else (theirs, ours):
            run.take_turn(batches)
        print(f"{(turn + 1) * TURN:4}{ours.losses[-1]:10.4f}{theirs.losses[-1]:10.4f}", flush=True)

    gap = max(abs(x / y - 1) for x, y in zip(ours.losses, theirs.losses, strict=True))
    print(f"The losses differ by at most {gap:.3%}.")
    for name, run in (("flashgen", ours), ("PyTorch", theirs)):
        rate = TURN * a.batch * a.length / statistics.median(run.seconds[1:])
        print(f"{name}: {rate:,.0f} tokens a second")


if __name__ == "__main__":
    main()
