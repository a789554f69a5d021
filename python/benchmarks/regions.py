"""The Markdown and the plots that each suite's results become."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

import svg
from results import Row, Suite

NAMES = {"cudnn": "cuDNN", "fa2": "FlashAttention-2", "flex": "FlexAttention"}
TIMES = "\N{MULTIPLICATION SIGN}"
MICROSECONDS = "\N{MICRO SIGN}s"
Blocks = list[str]  # paragraphs and tables


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["|" + "".join(f" {c} |" if c != "" else " |" for c in row) for row in (head, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(head), *lines[1:]])


def short(n: int) -> str:
    return str(n) if n % 1024 else f"{n // 1024}k"


def ratio(value: float) -> str:
    """A loss is bold, and has as many digits as show it."""
    text = f"{value:.2f}"
    if value >= 1:
        return text + TIMES
    return f"**{text if text != '1.00' else f'{min(value, 0.999):.3f}'}{TIMES}**"


def mean(rows: Iterable[Row], who: str, over: str) -> str:
    return ratio(statistics.geometric_mean(row.speed(who, over) for row in rows))


def where(row: Row) -> str:
    case = row.case
    if "model" in case:
        return f"{case['model']}, batch {case['batch']}, n={case['n']}"
    if "keys" in case:
        return f"batch {case['batch']}, {short(case['keys'])} keys"
    if "variant" in case:
        return f"{case['variant']}, {case['pass']}"
    d = f"{case['d']}/{case['dv']}" if case["dv"] else case["d"]
    return f"d={d}{', causal' * case['causal']}, n={short(case['n'])}"


def summary(over: str, lines: Mapping[str, tuple[Sequence[Row], str]]) -> str:
    """Each line has some rows, and the candidate in them that is compared with `over`."""
    cells = []
    for title, (rows, who) in lines.items():
        speeds = [row.speed(who, over) for row in rows]
        worst = f"{ratio(min(speeds))} ({where(rows[speeds.index(min(speeds))])})"
        slower = f"{sum(speed < 1 for speed in speeds)} of {len(rows)}"
        cells.append((title, mean(rows, who, over), worst, ratio(max(speeds)), slower))
    return table((f"Against {NAMES[over]}", "Mean", "Least", "Most", "Slower in"), cells)


def grid(rows: Sequence[Row], *candidates: str) -> str:
    def cell(row: Row) -> str:
        return " / ".join(f"{row.tflops(who):.0f}" for who in candidates)

    lengths = dict.fromkeys(f"n={short(row.case['n'])}" for row in rows)
    lines = itertools.groupby(rows, lambda row: (row.case["d"], row.case["causal"]))
    return table(
        ("d", "Causal", *lengths),
        ((d, "yes" if causal else "no", *map(cell, line)) for (d, causal), line in lines),
    )


def forward(suite: Suite) -> Blocks:
    return [
        summary("cudnn", {"Forward": (suite.rows, "flashgen")}),
        "![Forward's TFLOP/s](performance/forward.svg)",
        "TFLOP/s of flashgen / cuDNN:",
        grid(suite.rows, "flashgen", "cudnn"),
    ]


def backward(suite: Suite) -> Blocks:
    modes = {"Backward": (suite.rows, "flashgen"), "Deterministic": (suite.rows, "deterministic")}
    return [
        summary("cudnn", modes),
        "![Backward's TFLOP/s](performance/backward.svg)",
        "TFLOP/s of flashgen / its deterministic mode / cuDNN:",
        grid(suite.rows, "flashgen", "deterministic", "cudnn"),
    ]


def grouped(suite: Suite) -> Blocks:
    def cell(row: Row) -> str:
        return f"{row.tflops('flashgen'):.0f}, {ratio(row.speed('flashgen', 'cudnn'))}"

    sizes = dict.fromkeys(f"{r.case['batch']} {TIMES} {short(r.case['n'])}" for r in suite.rows)
    lines = itertools.groupby(suite.rows, lambda row: row.case["heads"])
    return [
        f"TFLOP/s, and speed over cuDNN's, whose mean is {mean(suite.rows, 'flashgen', 'cudnn')}:",
        table(("Heads", *sizes), ((heads, *map(cell, line)) for heads, line in lines)),
    ]


def offgrid(suite: Suite) -> Blocks:
    passes = {name.title(): (suite.of(name), "flashgen") for name in ("forward", "backward")}
    lines = (
        (
            *(both[0].case[key] for key in ("model", "batch", "n")),
            *(f"{r.tflops('flashgen'):.0f}, {ratio(r.speed('flashgen', 'cudnn'))}" for r in both),
        )
        for both in zip(suite.of("forward"), suite.of("backward"), strict=True)
    )
    return [
        summary("cudnn", passes),
        "![Speed over cuDNN's, by length](performance/offgrid.svg)",
        "<details><summary>Each problem's TFLOP/s, and speed over cuDNN's</summary>",
        table(("Heads of", "Batch", "n", *passes), lines),
        "</details>",
    ]


def single_queries(suite: Suite) -> list[Row]:
    return [row for row in suite.rows if row.case["queries"] == 1]


def decode(suite: Suite) -> Blocks:
    columns = {"flashgen": "flashgen", "cudnn": NAMES["cudnn"], "fa2": NAMES["fa2"]}
    columns |= {"pages of 1": "Pages of 1", "sm80": "Forced to `sm80`", "e4m3": "e4m3"}
    lines = (
        (
            *(short(row.case[key]) for key in ("batch", "keys", "queries")),
            *(f"{row.microseconds[w]:.1f}" if w in row.microseconds else "" for w in columns),
        )
        for row in suite.rows
    )
    drafts = next(row for row in suite.rows if "copy" in row.microseconds)
    ours, copy = (drafts.terabytes_per_second(who) for who in ("flashgen", "copy"))
    return [
        summary("cudnn", {"Single queries": (single_queries(suite), "flashgen")}),
        "![Decode's TB/s](performance/decode.svg)",
        f"Times in {MICROSECONDS}:",
        table(("Batch", "Keys", "Queries", *columns.values()), lines),
        f"{drafts.case['queries']} queries read {ours:.2f} TB/s, where a copy moves {copy:.2f}.",
    ]


def requests(suite: Suite) -> Blocks:
    tree, ragged = (suite.of(kind)[0].microseconds for kind in ("tree", "ragged"))
    lines = [
        (
            "A tree of 16 drafts, batch 16, 8k keys",
            tree["tree"],
            f"{tree['chain']:.1f} for a chain",
        ),
        (
            "One request of 64k and 63 of 512",
            ragged["64k and 512"],
            f"{ragged['1520']:.1f} for 64 of 1520",
        ),
    ]
    for row in suite.of("prefill"):
        t = row.microseconds
        beside = [f"{t['dense']:.1f} dense"]
        beside += (f"{t[pages]:.1f} with {pages}" for pages in ("pages of 256", "pages of 1"))
        title = f"Causal prefill, {row.case['batch']} {TIMES} {short(row.case['n'])}"
        lines.append((title, t["pages of 16"], "; ".join(beside)))
    return [table(("Case", MICROSECONDS, "Beside"), ((a, f"{t:.1f}", b) for a, t, b in lines))]


def types(suite: Suite) -> Blocks:
    lines = (
        (
            *map(short, row.case.values()),
            *(f"{time:.1f}" for time in row.microseconds.values()),
        )
        for row in suite.rows
    )
    return [table(("Batch", "Keys", "Queries", *suite.rows[0].microseconds), lines)]


def steps_table(rows: Sequence[Row], *keys: str) -> str:
    titles = {"heads": "Heads", "d": "d", "page": "Page size"}
    calls = "flashgen", "scheduled"

    def over_ideal(row: Row, who: str) -> float:
        return row.speed("ideal", who)

    lines = [
        (
            row.case["step"].replace(" x ", f" {TIMES} "),
            *(row.case[key] for key in keys),
            f"{row.microseconds['ideal']:.1f}",
            *(f"{row.microseconds[who]:.1f} ({over_ideal(row, who):.2f})" for who in calls),
        )
        for row in rows
    ]
    means = (statistics.geometric_mean(over_ideal(row, who) for row in rows) for who in calls)
    lines.append(("Mean", *[""] * (len(keys) + 1), *(f"({value:.2f})" for value in means)))
    return table(("Step", *map(titles.__getitem__, keys), "Ideal", "A call", "Scheduled"), lines)


def engine(suite: Suite) -> Blocks:
    prefill, prefix = (suite.of(kind)[0].microseconds for kind in ("prefill", "prefix"))
    caches = {"pages of 16": "pages of 16", "pages of 1": "pages of 1", "e4m3": "e4m3 pages of 16"}
    lines = [
        (f"Causal prefill, 2 {TIMES} 4k, from {title}", prefill[who], "dense", prefill["dense"])
        for who, title in caches.items()
    ]
    shares = "64 decodes that share 8,000 of 8,500 keys"
    lines += [
        (title, prefix[who], "sharing none", prefix["none shared"])
        for who, title in (("8000 shared", shares), ("8000 shared, scheduled", "Scheduled"))
    ]
    for row in suite.of("invariant"):
        title, t = row.case["step"].replace(" x ", f" {TIMES} "), row.microseconds
        lines.append((f"Batch-invariant, {title}", t["invariant"], "the plain mode", t["plain"]))
    cells = ((case, f"{t:.1f}", f"{t / base:.2f}", over) for case, t, over, base in lines)
    return [
        steps_table(suite.of("engine"), "heads"),
        "<details><summary>Random steps with other heads and pages</summary>",
        steps_table(suite.of("other"), "heads", "d", "page"),
        "</details>",
        table(("With heads 32/8", MICROSECONDS, "Time", "Over that of"), cells),
    ]


def in_pairs(rows: Sequence[Row]) -> Iterable[tuple[Row, Row]]:
    """Forward and backward."""
    return zip(rows[::2], rows[1::2], strict=True)


def odd(suite: Suite) -> Blocks:
    def speed(row: Row) -> float:
        return min(row.speed("flashgen", who) for who in NAMES if who in row.microseconds)

    def shape(row: Row) -> tuple[object, ...]:
        batch, heads, len_q, len_k, d, shortest, _ = row.case.values()
        lengths = f"{shortest} to {len_q}, packed" if shortest else f"{len_q} {TIMES} {len_k}"
        return batch, heads, lengths, d

    pairs = list(in_pairs(suite.rows))
    lines = [
        (
            *shape(both[0]),
            *(f"{row.microseconds['flashgen']:.1f}, {ratio(speed(row))}" for row in both),
            f"{both[0].speed('ideal', 'flashgen'):.2f}",
        )
        for both in pairs
    ]
    means = (statistics.geometric_mean(map(speed, rows)) for rows in zip(*pairs, strict=True))
    ideal = statistics.geometric_mean(row.speed("ideal", "flashgen") for row, _ in pairs)
    lines.append(("Mean", "", "", "", *map(ratio, means), f"{ideal:.2f}"))
    head = "Batch", "Heads", "Lengths", "d", "Forward", "Backward", "Forward over the ideal time"
    return [table(head, lines)]


def flex(suite: Suite) -> Blocks:
    titles = {"causal": "Causal", "softcap": "Causal with softcap"}
    titles |= {"alibi": "Causal with ALiBi", "window": "A window of 1024"}
    lines = (
        (
            titles[both[0].case["variant"]],
            *(f"{r.microseconds['flashgen']:.0f} / {r.microseconds['flex']:.0f}" for r in both),
        )
        for both in in_pairs(suite.rows)
    )
    return [
        summary("flex", {"Both passes": (suite.rows, "flashgen")}),
        table((f"{MICROSECONDS} of flashgen / FlexAttention", "Forward", "Backward"), lines),
    ]


def masks(suite: Suite) -> Blocks:
    def times(rows: Iterable[Row], who: str, over: str) -> list[str]:
        return [f"{row.speed(over, who):.2f}" for row in rows]

    lines = [
        ("Causal as a Lua mask", "the built-in", *times(suite.of("lua"), "Lua", "built-in")),
        ("A window of 1024 at n=64k, batch 1", "n=4k", *times(suite.of("window"), "64k", "4k")),
    ]
    for both in in_pairs(suite.of("documents")):
        case = both[0].case
        title = f"A {'causal ' * case['causal']}mask of {case['documents']} documents a sequence"
        built, given = (times(both, who, "packed") for who in ("mask", "with its map given"))
        lines.append((title, "a packed batch", *map("{} ({})".format, built, given)))
    return [table(("Time of", "Over that of", "Forward", "Backward"), lines)]


def scores(suite: Suite) -> Blocks:
    names = "bias", "mask", "dropout"
    dense = (
        (
            f" {TIMES} ".join(str(row.case[key]) for key in ("batch", "heads", "n", "d")),
            row.case["pass"],
            *(f"{row.speed('plain', n):.2f}, {ratio(row.speed(n, f'cudnn {n}'))}" for n in names),
        )
        for row in suite.of("dense")
    )
    spreads = (
        (
            *(row.case[key] for key in ("spread", "lead")),
            "bf16" if "bfloat16" in row.case["dtype"] else "fp16",
            ratio(row.speed("default", "hope=0")),
        )
        for row in suite.of("spread")
    )
    softcap, alibi = (suite.of("functions")[0].speed("plain", n) for n in ("softcap", "alibi"))
    return [
        "Time over that of plain attention, and speed over cuDNN's:",
        table(("Shape", "Pass", *(name.title() for name in names)), dense),
        f"In causal forward at the first shape, softcap takes {softcap:.2f} times the plain time,\n"
        f"and ALiBi {alibi:.2f}. Speculative softmax there runs at these speeds:",
        table(("Deviation of scores", "Lead of the first key", "Type", "Over `hope=0`"), spreads),
    ]


def blocks(suite: Suite) -> Blocks:
    lines = (
        (
            *row.case.values(),
            f"{row.tflops('flashgen'):.0f}",
            ratio(row.speed("flashgen", "dense")),
            ratio(row.speed("flashgen", "flex")) if "flex" in row.microseconds else "",
        )
        for row in suite.rows
    )
    return [table(("Block", "Pass", "TFLOP/s", "Over dense", "Over FlexAttention"), lines)]


def sm80(suite: Suite) -> Blocks:
    passes = {name: suite.of(f"sm80-{name}") for name in ("forward", "backward")}
    rates = {name: [row.tflops("flashgen") for row in rows] for name, rows in passes.items()}
    spans = (f"{min(r):.0f} to {max(r):.0f} in {name}" for name, r in rates.items())
    return [
        summary("fa2", {name.title(): (rows, "flashgen") for name, rows in passes.items()}),
        f"TFLOP/s are {', and '.join(spans)}.",
    ]


def layouts(suite: Suite) -> Blocks:
    rows = suite.of("layouts")
    speeds = {
        "A quarter of the key heads": [row.speed("grouped", "flashgen") for row in rows],
        "A packed batch": [row.speed("packed", "flashgen") for row in rows],
        "fp16": [row.speed("fp16", "flashgen") for row in rows],
        "fp16, each over cuDNN": [
            row.speed("fp16", "cudnn-fp16") / row.speed("flashgen", "cudnn") for row in rows
        ],
    }
    lines = ((t, ratio(statistics.geometric_mean(s)), ratio(min(s))) for t, s in speeds.items())
    return [
        summary("cudnn", {"d=72, 96 and 192/128": (suite.of("dims"), "flashgen")}),
        table(("Against dense bf16", "Mean", "Least"), lines),
    ]


def unfused(suite: Suite) -> Blocks:
    step, sizes = suite.of("step")[0], suite.of("memory")
    titles = {"unfused": "Matmul, softmax, matmul in PyTorch", **NAMES}
    lines = (
        (
            titles.get(who, who),
            f"{time / 1e3:.2f} ms",
            f"{step.peak_bytes[who] / 1e9:.2f} GB",
            f"{step.moved_bytes[who] / 1e9:.2f} GB" if who in step.moved_bytes else "not counted",
        )
        for who, time in step.microseconds.items()
    )
    each = [row.peak_bytes["flashgen"] / row.case["n"] for row in sizes]
    span = " to ".join(dict.fromkeys(f"{bound(each):,.0f}" for bound in (min, max)))
    first, last = (short(row.case["n"]) for row in (sizes[0], sizes[-1]))
    return [
        table(("", "Time", "Memory", "HBM traffic"), lines),
        f"With 16 heads, flashgen's peak is {span} bytes a token at every power of two from\n"
        f"n={first} to n={last}.",
    ]


def accuracy(suite: Suite) -> Blocks:
    lines = (
        (
            row.case["dtype"] + ", deterministic" * row.case["deterministic"],
            *(f"{error:.2e}".replace("e-0", "e-") for error in row.errors.values()),
        )
        for row in suite.rows
    )
    return [table(("", *suite.rows[0].errors), lines)]


def host(suite: Suite) -> Blocks:
    start, calls = suite.of("compile")[0].microseconds, suite.of("call")
    lines = (
        (who if "PyTorch" in who else f"`{who}`", *(f"{c.microseconds[who]:.1f}" for c in calls))
        for who in calls[0].microseconds
    )
    return [
        f"A cold compile takes {start['cold'] / 1e6:.1f} s, and a disk hit in a new process "
        f"{start['warm'] / 1e6:.3f} s.",
        table((f"Host {MICROSECONDS} for a call", *(call.case["title"] for call in calls)), lines),
    ]


def training(suite: Suite) -> Blocks:
    def line(row: Row) -> tuple[str, ...]:
        tokens = row.case["batch"] * row.case["n"]
        rates = (f"{round(tokens / time * 1e6, -2):,.0f}" for time in row.microseconds.values())
        return (
            row.case.get("model", "GPT-2"),
            f"{row.case['steps']} of {row.case['batch']} {TIMES} {row.case['n']}",
            " / ".join(rates),
            ratio(row.speed("flashgen", "PyTorch")),
            f"{row.errors['loss']:.2%}",
        )

    head = "Model", "Steps", "Tokens a second, flashgen / PyTorch", "Speed", "Losses differ by"
    return [table(head, map(line, suite.rows))]


# In the order of the page.
OF_SUITES: dict[str, Callable[[Suite], Blocks]] = {
    region.__name__: region
    for region in (
        *(forward, layouts, backward, grouped, offgrid, decode, requests, types, engine, odd),
        *(flex, masks, scores, blocks, sm80, unfused, accuracy, host, training),
    )
}


def hardware(suites: Mapping[str, Suite]) -> Blocks:
    groups: dict[tuple[str, str], list[str]] = {}
    for name in (name for name in OF_SUITES if name in suites):
        software = ", ".join(f"{part} {number}" for part, number in suites[name].versions.items())
        groups.setdefault((suites[name].gpu, software), []).append(name)
    blocks = []
    for (gpu, software), names in groups.items():
        phases: dict[float, list[str]] = {}
        for name in names:
            phases.setdefault(suites[name].phase_ms, []).append(f"`{name}`")
        lines = ((", ".join(some), f"{ms:g} ms" if ms else "none") for ms, some in phases.items())
        blocks += [f"On an {gpu}, with {software}:", table(("Suites", "Phase"), lines)]
    return blocks


def headline(suites: Mapping[str, Suite]) -> Blocks:
    """For the README. Empty until all of its suites are there."""
    names = "forward", "backward", "offgrid", "decode", "flex"
    if not all(name in suites for name in names):
        return []
    cudnn = f"cuDNN {suites['forward'].versions['cuDNN']}"
    gpus = " and ".join(dict.fromkeys(suites[name].gpu for name in names))
    lines = (
        ("Forward, head dims 64 to 256, lengths 1k to 16k", suites["forward"].rows, "cudnn", cudnn),
        ("Backward, likewise", suites["backward"].rows, "cudnn", cudnn),
        (
            "Forward, real models' heads at odd lengths",
            suites["offgrid"].of("forward"),
            "cudnn",
            cudnn,
        ),
        ("Backward, likewise", suites["offgrid"].of("backward"), "cudnn", cudnn),
        (
            "Decode from pages of 16",
            single_queries(suites["decode"]),
            "cudnn",
            f"{cudnn} on a contiguous cache",
        ),
        ("Variants", suites["flex"].rows, "flex", "compiled FlexAttention"),
    )
    cells = ((title, mean(rows, "flashgen", who), name) for title, rows, who, name in lines)
    return [f"On an {gpus} in bf16, as geometric means:", table(("", "Speed", "Against"), cells)]


def texts(suites: Mapping[str, Suite]) -> dict[str, str]:
    """Each region that these suites can fill, by its name."""
    blocks = {name: region(suites[name]) for name, region in OF_SUITES.items() if name in suites}
    blocks |= {"hardware": hardware(suites), "headline": headline(suites)}
    return {name: "\n\n".join(some) for name, some in blocks.items() if some}


def grid_plot(name: str, suite: Suite, *candidates: str) -> str:
    cases = (row.case for row in suite.rows)
    labels = [(short(c["n"]), f"d={c['d']}{', causal' * c['causal']}") for c in cases]
    series = {NAMES.get(who, who): [row.tflops(who) for row in suite.rows] for who in candidates}
    return svg.bars(f"{name} on an {suite.gpu}, in TFLOP/s by length", labels, series)


def offgrid_plot(suite: Suite) -> str:
    series = {
        name: [(row.case["n"], row.speed("flashgen", "cudnn")) for row in suite.of(name)]
        for name in ("forward", "backward")
    }
    return svg.ratios(f"Speed over cuDNN's on an {suite.gpu}", "length", series)


def decode_plot(suite: Suite) -> str:
    labels = [
        (f"{case['batch']} {TIMES} {short(case['keys'])}", f"queries a request: {case['queries']}")
        for case in (row.case for row in suite.rows)
    ]
    series = {
        NAMES.get(who, who): [
            row.terabytes_per_second(who) if who in row.microseconds else 0 for row in suite.rows
        ]
        for who in ("flashgen", "cudnn", "fa2")
    }
    return svg.bars(f"Decode on an {suite.gpu}, in TB/s by batch {TIMES} keys", labels, series)


def plots(suites: Mapping[str, Suite]) -> dict[str, str]:
    """Each plot that these suites can fill, by its suite's name."""
    makers: dict[str, Callable[[Suite], str]] = {
        "forward": lambda s: grid_plot("Forward", s, "flashgen", "cudnn"),
        "backward": lambda s: grid_plot("Backward", s, "flashgen", "cudnn", "deterministic"),
        "offgrid": offgrid_plot,
        "decode": decode_plot,
    }
    return {name: make(suites[name]) for name, make in makers.items() if name in suites}
