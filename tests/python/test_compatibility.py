"""What a release has promised, besides the C interface: later ones may only add to it."""

import json

import interface
import pytest
from conftest import BUILD

FIXTURES = interface.BASELINE.parent
SMALL = "--d 8 --n 70 --batch 1 --heads 2"
ONE_TILING = "--tile m=128,n=96,stages=2,q_stages=2,pingpong=1,chain=0"

KERNEL = "spec arch tiling registers spill_bytes serialized shared_bytes cubin_bytes"
TRIAL = "spec arch tiling gpu batch heads kv_heads n nk"
TIMING = "tiling outcome microseconds tflops"


def test_flags_and_python_arguments_keep_every_promise_of_the_baseline():
    promised = set(interface.BASELINE.read_text().splitlines())
    assert sorted(promised - set(interface.facts(BUILD / "flashgen"))) == []


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        (f"compile {SMALL}", f"{KERNEL} cached seconds"),
        (f"check {SMALL}", f"{TRIAL} passed relative_l2 error_ratio"),
        (f"bench {SMALL}", f"{TRIAL} microseconds spread tflops terabytes_per_second"),
        (
            f"tune {SMALL} {ONE_TILING}",
            f"{TIMING} gpu spec shape default_microseconds default_tflops candidates",
        ),
        (f"inspect {FIXTURES}/v1.fgpack", KERNEL),
        ("cache list", f"{KERNEL} file bytes damaged"),
        ("cache clear", "removed"),
        ("cache dir", "dir"),
        ("doctor", "version cache lua nvrtc driver gpu can_compile can_run"),
    ],
    ids=lambda text: text.split()[0],
)
def test_json_keeps_its_keys(cli, line, keys):
    if line == "cache list":
        cli(f"compile {SMALL}", emulator=True)
    first = json.loads(cli(f"{line} --json", emulator=True).splitlines()[0])
    assert set(keys.split()) - set(first) == set()


def test_the_first_manifests_name_the_same_kernels(cli):
    """Packs and tuning records find a kernel by these names."""
    cli(f"pack -o out.fgpack {FIXTURES}/v1.manifest.lua", emulator=True)
    kernels = [json.loads(line) for line in cli("inspect out.fgpack --json").splitlines()]
    assert [f"{kernel['arch']} {kernel['spec']}" for kernel in kernels] == [
        "sm_90a forward-fp16-d16v8-causal",
        "sm_90a backward-fp16-d16v8-causal-deterministic",
        "sm_90a decode-bf16-d16-e4m3-invariant",
        "sm_90a forward-bf16-d8-causal-packed-cache",
        "sm_90a forward-bf16-d8-bias32-window-c230887b6d4df11b",
        "sm_90a forward-bf16-d8-sm80-shared65536",
        "sm_80 append-bf16-d8",
        "sm_80 merge-bf16-d8",
    ]


def test_the_first_variants_run_under_the_same_name(cli):
    line = f"check {SMALL} --pass backward --variant {FIXTURES}/v1.variant.lua --json"
    report = json.loads(cli(line, emulator=True))
    assert (report["spec"], report["passed"]) == ("backward-bf16-d8-b749d9c3f9bb664b", True)
