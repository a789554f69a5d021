"""From a logged run to a tuned pack for a fleet, on the emulator, whose device 3 is an sm_86."""

import functools
import json
import re
import sys

import pytest
from conftest import BUILD

FULL, RUNTIME = BUILD / "tests/serve_on_flashgen", BUILD / "tests/serve_on_flashgen-rt"
PYTHON_HOST = """
import torch, flashgen
x = torch.ones(1, 20, 2, 8, dtype=torch.bfloat16)
for n in 20, 19:
    assert flashgen.attention(*[x[:, :n]] * 3).eq(1).all()
"""
# The emulator's timings mean nothing, so each search gets one candidate, which is not the default.
DECODE = "16x16,warps=2,stages=3,blocks=1,once=0"
FORWARD = "128x96,stages=2,q_stages=2,pingpong=1,chain=0"


@pytest.fixture
def cli(cli):
    return functools.partial(cli, emulator=True)


def objects(output):
    return [json.loads(line) for line in output.splitlines()]


def tiling_in(output):
    return re.search(r"tiling ([^:\s]+)", output)[1]


def from_packs(paths):
    return {"FLASHGEN_PACKS": paths, "FLASHGEN_PACKS_ONLY": "1"}


def test_a_c_host_is_logged_tuned_and_packed_for_a_fleet(cli, tmp_path):
    untuned = tiling_in(cli("", program=FULL, FLASHGEN_USAGE_LOG="used.lua"))
    log = (tmp_path / "used.lua").read_text()
    kernel = "arch = 'sm_90a', pass = 'decode', dtype = 'bf16', d = 8, dv = 8,"
    shape = "batch = 2, heads = 4, kv_heads = 2, n = 1, nk = 48,"
    assert re.sub("nk = 4[67]", "nk = 48", log).splitlines() == [  # whichever thread came first
        f"planned {{ {kernel} }}",
        f"kernels {{ {kernel} {shape} page_size = 8, }}",
        f"kernels {{ {kernel} {shape} page_size = 24, }}",
    ]

    pending = objects(cli("tune used.lua --dry-run --json"))
    assert [(r["outcome"], r["shape"].split()[-1]) for r in pending] == [
        ("pending", "p=8"),
        ("pending", "p=24"),
    ]
    assert cli("records export") == ""
    assert re.match(
        r"1/2 decode-bf16-d8 b=2 h=4/2 n=1x4. p=8: searching\n(.*\n)?1/2 .* 1 tried, done\n$",
        cli(f"-c '{BUILD}/flashgen tune used.lua --tile {DECODE} 2>&1 >table'", program="sh"),
    )
    cli(f"tune used.lua --tile {DECODE} --arch sm_86 --device 3")
    tuned = {record["arch"]: record["tiling"] for record in objects(cli("records export"))}
    assert tiling_in(cli("", program=FULL)) == tuned["sm_90a"] != untuned

    packed = cli("pack -o fleet.fgpack --arch sm_90a,sm_86,sm_120 used.lua")
    assert "2 of 3 kernels tuned" in packed
    for device, arch in (0, "sm_90a"), (3, "sm_86"):
        output = cli(str(device), program=RUNTIME, FLASHGEN_PACKS="fleet.fgpack")
        assert tiling_in(output) == tuned[arch]
        assert tuned[arch].startswith(DECODE)


def test_a_python_host_is_logged_tuned_and_packed_for_a_fleet(cli, tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "host.py").write_text(PYTHON_HOST)
    settings = {"PYTHONPATH": str(BUILD.parent / "python"), "FLASHGEN_EMULATOR": "1"}
    host = functools.partial(cli, "host.py", program=sys.executable, FLASHGEN_LOG="debug")
    untuned = tiling_in(host(FLASHGEN_USAGE_LOG="used.lua", **settings))
    _, ran = (tmp_path / "used.lua").read_text().splitlines()
    assert ran.endswith("batch = 1, heads = 2, kv_heads = 2, n = 20, nk = 20, }")
    (result,) = objects(cli(f"tune used.lua --tile {FORWARD} --json"))
    assert "1 of 3 kernels tuned" in cli("pack -o a.fgpack --arch sm_90a,sm_80,sm_120 used.lua")
    output = host(FLASHGEN_PACKS="a.fgpack", FLASHGEN_NVRTC="/missing", **settings)
    assert tiling_in(output) == result["tiling"] != untuned


def test_sizes_that_a_plan_leaves_out_match_any_record(cli, tmp_path):
    def emitted(flags):
        return tiling_in(cli(f"emit --pass decode --d 8 {flags}"))

    def served(flags, pack):
        return tiling_in(cli(f"compile --pass decode --d 8 {flags}", **from_packs(pack)))

    others = "--nk 4096", "--nk 64 --heads 2", "--batch-invariant"
    untuned = [emitted(flags) for flags in others]
    short, longer = DECODE, DECODE.replace("stages=3", "stages=2")
    for keys, tile in (64, short), (512, longer):
        cli(f"records pin --pass decode --d 8 --nk {keys} --heads 4 --kv-heads 2 --tile {tile}")
    assert [emitted(flags) for flags in others] == untuned

    cli("pack -o every.fgpack --pass decode --d 8")
    cli("pack -o merged.fgpack every.fgpack every.fgpack")
    for flags, tile in ("", longer), ("--nk 50", short), ("--nk 4096", untuned[0]):
        assert emitted(flags).startswith(tile)
        assert served(flags, "every.fgpack") == served(flags, "merged.fgpack") == emitted(flags)

    # A stale record gives way to the next nearest, and a pin keeps today's choice.
    pins = objects(cli("records export"))
    stale = [pin | {"pinned": pin["len_k"] == 64, "nvrtc": 12000} for pin in pins]
    (tmp_path / "cache/records.jsonl").write_text("\n".join(map(json.dumps, stale)))
    assert emitted("").startswith(short)
    cli("records pin --pass decode --d 8")
    assert emitted("--nk 4096 --heads 2").startswith(short)


def test_a_pack_serves_the_nearest_gpus_that_can_run_it(cli):
    def serving(arch, packs="old.fgpack:new.fgpack", status=0):
        return cli(f"compile --pass merge --d 8 --arch {arch}", status, **from_packs(packs))

    cli("pack -o old.fgpack --pass merge --d 8 --arch sm_80,sm_87,sm_90a")
    cli("pack -o new.fgpack --pass merge --d 8 --arch sm_86")
    for gpu, kernel in (80, 80), (86, 86), (87, 87), (89, 86):
        assert f"for sm_{kernel}:" in serving(f"sm_{gpu}")
    assert "for sm_80:" in serving("sm_89", "old.fgpack")
    assert "for sm_80, only for sm_86" in serving("sm_80", "new.fgpack", 1)
    assert "for sm_87, only for sm_86" in serving("sm_87", "new.fgpack", 1)
    for gpu in "sm_91", "sm_100":
        assert f"no pack has merge-bf16-d8 for {gpu}, only for" in serving(gpu, status=1)
    line = "check --pass merge --d 8 --n 9 --device 3"
    assert "passed" in cli(line, **from_packs("old.fgpack"))


def test_a_kernel_cannot_serve_a_gpu_with_too_little_shared_memory(cli):
    problem = "--pass decode --d 128 --n 1"
    cli(f"pack -o a100.fgpack {problem} --arch sm_80")
    (kernel,) = objects(cli("inspect a100.fgpack --json"))
    refusal = cli(f"compile {problem} --arch sm_89", 1, **from_packs("a100.fgpack"))
    assert f"for sm_80 needs {kernel['shared_bytes']} bytes of shared memory" in refusal
    assert "this GPU has 101376; make one with `flashgen pack -o FILE --arch sm_89" in refusal


def test_a_planned_kernel_counts_only_if_it_never_ran(cli, tmp_path):
    text = "planned { d = 8 }\nplanned { d = 16 }\nplanned { d = 16 }\nkernels { d = 8, n = 70 }\n"
    (tmp_path / "used.lua").write_text(text)
    listed = objects(cli("tune used.lua --dry-run --json"))
    assert [(r["spec"], r["shape"].split()[-1]) for r in listed] == [
        ("forward-bf16-d8", "n=70x70"),
        ("forward-bf16-d16", "n=4096x4096"),
    ]
    (tmp_path / "used.lua").write_text(f"{text}planned {{ d = 9 }}")
    assert "used.lua:5: head_dim is 9" in cli("tune used.lua --dry-run", 1)


def test_tune_takes_a_list_of_page_sizes(cli):
    listed = objects(cli("tune --pass forward,decode --n 1 --page-size 1,64 --dry-run --json"))
    assert [r["shape"].partition(" p=")[2] for r in listed] == ["", "", "1", "64"]


def test_python_has_a_dry_run_too(cli):
    call = "flashgen.tune(pass_='decode', page_size=32, dry_run=True)"
    settings = {"PYTHONPATH": str(BUILD.parent / "python")}
    output = cli(f'-c "import flashgen; print({call})"', program=sys.executable, **settings)
    assert re.search(r"shape='.* p=32'.*outcome='pending'", output)
