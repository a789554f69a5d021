"""Times candidates side by side.

The GPU is power-limited, so whoever runs after a pause looks faster by up to a tenth. Each round
therefore takes the candidates in a new order, and runs each untimed before it times it.
"""

from __future__ import annotations

import math
import random
import statistics
from collections.abc import Callable, Iterable, Mapping

import torch

Run = Callable[[], object]

CALLS_PER_GRAPH = 4
_order = random.Random(0)


def begin() -> None:
    """Names the GPU and leaves the default stream, which graphs cannot capture."""
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and PyTorch sees none")
    torch.manual_seed(0)
    torch.cuda.set_stream(torch.cuda.Stream())
    cudnn = torch.backends.cudnn.version()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {cudnn}")


def _capture(run: Run) -> torch.cuda.CUDAGraph:
    run()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for _ in range(CALLS_PER_GRAPH):
            run()
    finally:
        graph.capture_end()
    return graph


def _milliseconds(graph: torch.cuda.CUDAGraph, replays: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for i in range(2 * replays):
        if i == replays:
            start.record()
        graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / replays


def microseconds(
    candidates: Mapping[str, Run], rounds: int = 3, phase_ms: float = 120
) -> dict[str, float]:
    """The median time of one call of each candidate."""
    graphs = {name: _capture(run) for name, run in candidates.items()}
    replays = {name: math.ceil(phase_ms / _milliseconds(g, 1)) for name, g in graphs.items()}
    times: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(rounds):
        for name in _order.sample(list(graphs), len(graphs)):
            times[name].append(_milliseconds(graphs[name], replays[name]))
    del graphs
    torch.cuda.empty_cache()
    return {name: statistics.median(t) * 1e3 / CALLS_PER_GRAPH for name, t in times.items()}


def summarise(ratios: Iterable[float]) -> str:
    values = list(ratios)
    return f"geometric mean {statistics.geometric_mean(values):.3f}, least {min(values):.3f}"
