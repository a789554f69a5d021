"""Runs llama-bench with and without flashgen, on random q4_0 weights of Llama 3.1 8B's shape.

The folder is where examples/llama.cpp/build.sh has built llama-bench. The model takes 4.5 GB there.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

LAYERS, WIDTH, HIDDEN, HEADS, KEY_HEADS, D, WORDS = 32, 4096, 14336, 32, 8, 128, 128256
DEPTH, PROMPT, GENERATED = 32768, 512, 64
BLOCK, BLOCK_BYTES, SCALE = 32, 18, 0.004  # of q4_0
CACHE_TYPES = "f16", "q8_0", "q4_0"


def matrices() -> Iterator[tuple[str, int, int]]:
    """Their names, rows and columns."""
    yield from ((name, WORDS, WIDTH) for name in ("token_embd", "output"))
    shapes = {"attn_q": (WIDTH, WIDTH), "attn_output": (WIDTH, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
    shapes |= dict.fromkeys(("attn_k", "attn_v"), (KEY_HEADS * D, WIDTH))
    shapes |= dict.fromkeys(("ffn_gate", "ffn_up"), (HIDDEN, WIDTH))
    for layer in range(LAYERS):
        yield from ((f"blk.{layer}.{name}", *shape) for name, shape in shapes.items())


def write_model(path: Path, source: Path) -> None:
    sys.path.append(str(source / "gguf-py"))
    import gguf

    draw = np.random.default_rng(0)
    blocks = draw.integers(256, size=(2 * WORDS * WIDTH // BLOCK, BLOCK_BYTES), dtype=np.uint8)
    blocks.view(np.float16)[:, 0] = draw.choice([-SCALE, SCALE], len(blocks))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(4 * DEPTH)
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KEY_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(WORDS)
    writer.add_tokenizer_model("no_vocab")
    for name, rows, columns in matrices():
        count = rows * columns // BLOCK
        first = draw.integers(len(blocks) - count)
        own = blocks[first : first + count].reshape(rows, -1)
        writer.add_tensor(f"{name}.weight", own, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    norms = (f"blk.{layer}.{part}" for layer in range(LAYERS) for part in ("attn", "ffn"))
    for name in ("output", *norms):
        writer.add_tensor(f"{name}_norm.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def tokens_per_second(program: Path, model: Path, cache: str, flashgen: bool) -> list[float]:
    """Of a prompt and of generation, as the median of five runs."""
    flags = f"-fa 1 -ctk {cache} -ctv {cache} -d {DEPTH} -p {PROMPT} -n {GENERATED} -r 5 -o json"
    environment = os.environ | {"GGML_FLASHGEN": f"{flashgen:d}", "GGML_FLASHGEN_LOG": "1"}
    tests = subprocess.check_output([program, "-m", model, *flags.split()], env=environment)
    return [float(np.median(test["samples_ts"])) for test in json.loads(tests)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(".deps/llama"))
    parser.add_argument("--cache", nargs="+", choices=CACHE_TYPES, default=CACHE_TYPES)
    options = parser.parse_args()
    program, model = options.folder / "build/bin/llama-bench", options.folder / "random-8b.gguf"
    if not model.exists():
        write_model(model, options.folder / "source")
    for cache in options.cache:
        stock, ours = (tokens_per_second(program, model, cache, on) for on in (False, True))
        for title, before, after in zip(("prompt", "generation"), stock, ours, strict=True):
            print(f"{cache} {title}: {before:.1f} to {after:.1f} tokens/s, {after / before:.3f}x")


if __name__ == "__main__":
    main()
