"""The mma.sync family through the command: its targets, the tuner and packs."""

import json

import pytest

PROBLEM = "--family sm80 --shared-limit 101376 --d 8 --n 130 --batch 1 --heads 1 --causal"
ON_AMPERE = "--device 3 --d 8 --n 130 --batch 1 --heads 1"  # the emulator's sm_86


@pytest.mark.parametrize("arch", ["sm_80", "sm_87", "sm_121", "sm_130"])
def test_every_target_but_hopper_gets_this_family(cli, arch):
    source = cli(f"emit --arch {arch} --d 64")
    assert "mma.sync" in source
    assert "wgmma.mma_async" not in source


def test_an_older_target_is_refused(cli):
    assert "sm_80 or later" in cli("emit --arch sm_75", 1)


@pytest.mark.parametrize(
    "flags",
    [
        "--tile 128x64,warps=4,blocks=1,q_regs=1,imax=0",
        "--pass backward --tile 64x128,warps=8,team=2,fused=1,spread=1",
    ],
)
def test_the_tuner_checks_and_times_its_tilings(cli, flags):
    candidates = json.loads(cli(f"tune {PROBLEM} {flags} --json", emulator=True))["candidates"]
    assert sorted("stages=2" in c["tiling"] for c in candidates) == [False, True]
    assert all(c["microseconds"] > 0 for c in candidates)


def test_its_knobs_need_no_family_on_a_gpu_that_has_no_other(cli):
    line = f"tune {ON_AMPERE} --tile 128x64,warps=4,blocks=1,q_regs=1,imax=0,stages=2 --json"
    assert json.loads(cli(line, emulator=True))["tiling"].startswith("128x64,")
    refusal = cli(f"tune {ON_AMPERE} --tile warps=5", 2, emulator=True)
    assert "On GPUs other than Hopper, tiling is 'warps=5': warps is 5" in refusal


def test_check_reports_the_kernel_of_the_device_that_ran(cli):
    report = json.loads(cli(f"check {ON_AMPERE} --json", emulator=True))
    assert report["arch"] == "sm_86"
    assert "warps=" in report["tiling"]


def test_its_kernels_run_from_a_pack(cli):
    cli(f"pack -o app.fgpack {PROBLEM} --pass forward,backward", emulator=True)
    cli("cache clear")
    settings = {"FLASHGEN_PACKS": "app.fgpack", "FLASHGEN_PACKS_ONLY": "1"}
    assert "passed" in cli(f"check {PROBLEM} --pass backward", emulator=True, **settings)
