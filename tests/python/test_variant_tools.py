"""Variants in the command: the cache, the tuner and packs, on the emulator."""

import json
import sys

import pytest
from conftest import BUILD

TEXT = """local reach = int("reach")
local bias = tensor("bias", "float32", 1)
function score(s, b, h, q, k) return s + bias[k] end
function mask(b, h, q, k) return abs(q - k) < reach end
"""
PROBLEM = "--d 8 --n 130 --batch 1 --heads 1"


@pytest.fixture(autouse=True)
def _files(tmp_path):
    (tmp_path / "a.lua").write_text(TEXT)
    (tmp_path / "windows.lua").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "b.lua").write_text(TEXT.replace("<", "<="))


def compiled(cli, name, **settings):
    return json.loads(cli(f"compile {PROBLEM} --variant {name} --json", emulator=True, **settings))


def test_the_cache_knows_a_variant_by_its_text(cli):
    first, again, other = (compiled(cli, f"{name}.lua") for name in ("a", "windows", "b"))
    assert [kernel["cached"] for kernel in (first, again, other)] == [False, True, False]
    assert first["spec"] == again["spec"] != other["spec"]


def test_a_mistake_names_its_file_and_line(cli, tmp_path):
    (tmp_path / "a.lua").write_text(TEXT.replace("return abs", "if q < k then end return abs"))
    assert "a.lua:4: `if`" in cli(f"check {PROBLEM} --variant a.lua", 2, emulator=True)


def test_a_parameter_is_set_once(cli):
    line = f"check {PROBLEM} --variant a.lua --set reach=1,reach=2"
    assert "reach is bound twice" in cli(line, 2, emulator=True)


def test_each_variant_has_its_own_tuning_record(cli):
    few = "m=128,n=96,stages=2,q_stages=2,pingpong=1"
    result = json.loads(cli(f"tune {PROBLEM} --variant a.lua --tile {few} --json", emulator=True))
    assert {candidate["outcome"] for candidate in result["candidates"]} == {"timed"}
    assert compiled(cli, "windows.lua")["tiling"] == result["tiling"]
    assert "x96," not in compiled(cli, "b.lua")["tiling"]


def test_python_tunes_a_variant_by_its_path(cli):
    one = "m=128,n=96,stages=2,q_stages=2,pingpong=1,chain=0"
    call = f"flashgen.tune(variant='windows.lua', d=8, n=130, batch=1, heads=1, tile='{one}')"
    line = f'-c "import flashgen; print({call}[0].spec)"'
    spec = cli(line, emulator=True, program=sys.executable, PYTHONPATH=str(BUILD.parent / "python"))
    assert spec.strip() == compiled(cli, "a.lua")["spec"]


def test_a_pack_holds_a_variant_and_its_inputs(cli):
    problem = f"{PROBLEM} --features softcap+mask"
    cli(f"pack -o a.fgpack {problem} --variant a.lua", emulator=True)
    only = {"FLASHGEN_PACKS": "a.fgpack", "FLASHGEN_PACKS_ONLY": "1", "FLASHGEN_NVRTC": "/missing"}
    assert "passed" in cli(f"check {problem} --variant windows.lua", emulator=True, **only)
    assert "no pack has" in cli(f"check {problem} --variant b.lua", 1, emulator=True, **only)
