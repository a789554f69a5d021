"""The tuner, on the emulator. Its timings mean nothing, so no test depends on who wins."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import BUILD

PROBLEM = "--d 8 --n 130 --batch 1 --heads 1 --causal"
FEW = "m=128,stages=2,q_stages=2,pingpong=1"  # leaves n and chain open
ONE = f"{FEW},n=96,chain=0"


def chosen(cli, flags=PROBLEM, **settings):
    return json.loads(cli(f"compile {flags} --json", emulator=True, **settings))["tiling"]


def records(cli):
    return [json.loads(line) for line in cli("records export").splitlines()]


def edit_template(folder, name, before, after):
    text = (BUILD.parent / "templates" / name).read_text()
    assert before in text
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(text.replace(before, after))
    return {"FLASHGEN_TEMPLATE_DIR": str(folder)}


def test_bad_candidates_are_recorded_and_the_run_goes_on(cli, tmp_path):
    sabotage = """
        if (BN == 96 && $(tiling.chain)) for (volatile bool hung = true; hung;) {}
        if (BN == 96 && $(not tiling.chain)) __builtin_trap();
        if (BN == 64 && $(tiling.chain)) store_global(16, 0);
        if (BN == 64 && $(not tiling.chain) && self.group == 1) return;
        float lse[2];"""
    settings = edit_template(tmp_path, "sm90/forward_steps.cuh", "float lse[2];", sabotage)
    line = f"tune {PROBLEM} --tile {FEW} --timeout 3 --json"
    result = json.loads(cli(f"{line} --report report.html", emulator=True, **settings))
    outcomes = {
        (c["tiling"][:7].strip(","), "chain=1" in c["tiling"]): c["outcome"]
        for c in result["candidates"]
    }
    assert outcomes == {
        ("128x128", False): "timed",
        ("128x128", True): "timed",
        ("128x96", True): "hang",
        ("128x96", False): "fault",
        ("128x64", True): "fault",
        ("128x64", False): "wrong",
    }
    assert chosen(cli, **settings) == result["tiling"]
    assert (tmp_path / "report.html").read_text().count("<rect") == 6

    # A later run has the same plots, from the journal.
    again = json.loads(cli(f"{line} --report again.html", emulator=True, **settings))
    assert again["outcome"] == "recorded"
    assert [c["tiling"] for c in again["candidates"]] == [c["tiling"] for c in result["candidates"]]
    assert (tmp_path / "again.html").read_text().count("<rect") == 6

    # As if it had been killed before it stored the winner: nothing is tried twice.
    (tmp_path / "cache/records.jsonl").unlink()
    journal = (tmp_path / "cache/trials.jsonl").read_text()
    (tmp_path / "cache/trials.jsonl").write_text(journal + '{"schema": 1, "gp')
    resumed = json.loads(cli(line, emulator=True, **settings))
    assert [c["outcome"] for c in resumed["candidates"]] == [
        c["outcome"] for c in result["candidates"]
    ]
    assert (tmp_path / "cache/trials.jsonl").read_text().count("\n") == journal.count("\n")


def test_records_are_used_unless_they_are_stale_or_impossible(cli, tmp_path):
    longer = PROBLEM.replace("130", "4000")
    unmasked = PROBLEM.replace("--causal", "")
    untuned, untuned_longer, untuned_unmasked = (
        chosen(cli, p) for p in (PROBLEM, longer, unmasked)
    )
    with ThreadPoolExecutor(4) as pool:
        tables = list(
            pool.map(lambda _: cli(f"tune {PROBLEM} --tile {ONE}", emulator=True), range(4))
        )
    assert sum("recorded" in table for table in tables) == 3
    (record,) = records(cli)
    assert chosen(cli) == record["tiling"] != untuned
    assert chosen(cli, PROBLEM.replace("130", "400")) == record["tiling"]  # the same bucket
    assert chosen(cli, longer) == untuned_longer
    assert chosen(cli, unmasked) == untuned_unmasked

    assert chosen(cli, EMULATOR_NVRTC_VERSION="13010") == untuned
    commented = edit_template(tmp_path, "softmax/softmax.cuh", "// Online", "//\n// On-line")
    assert chosen(cli, **commented) == record["tiling"]
    changed = edit_template(tmp_path, "softmax/softmax.cuh", "THRESHOLD = 8", "THRESHOLD = 7")
    assert chosen(cli, **changed) == untuned
    cli(f"records pin {PROBLEM}", emulator=True)
    assert chosen(cli, **changed) == record["tiling"]

    impossible = record | {"tiling": "192x256", "pinned": True}
    (tmp_path / "cache/records.jsonl").write_text(f"nonsense\n{json.dumps(impossible)}\n")
    assert chosen(cli) == untuned
    cli(f"records remove {PROBLEM}", emulator=True)
    assert (tmp_path / "cache/records.jsonl").read_text() == "nonsense\n"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"nvrtc": 12000}, "it was measured with another NVRTC"),
        ({"digest": "0" * 16}, "the kernel has changed"),
        ({"tiling": "1x1", "pinned": True}, "tiling is '1x1'"),
        ({"schema": 2}, "the record has schema 2"),
    ],
)
def test_the_log_says_why_a_record_is_not_used(cli, tmp_path, change, reason):
    cli(f"records pin {PROBLEM}", emulator=True)
    record = records(cli)[0] | {"pinned": False} | change
    (tmp_path / "cache/records.jsonl").write_text(f"\n{json.dumps(record)}\n")
    log = cli(f"emit {PROBLEM}", emulator=True, FLASHGEN_LOG="warning")
    assert f"cache/records.jsonl:2: {reason}" in log


def test_a_pin_that_no_plan_would_use_is_refused(cli):
    assert "batch_invariant" in cli(f"records pin {PROBLEM} --batch-invariant", 2, emulator=True)


def test_a_budget_bounds_the_work_and_a_later_run_finishes_it(cli):
    lines = cli(
        f"tune {PROBLEM} --dtype bf16,fp16 --tile {FEW} --budget 0.05 --json", emulator=True
    )
    first, second = map(json.loads, lines.splitlines())
    assert len(first["candidates"]) < 6
    assert second["outcome"] == "skipped"
    assert records(cli)[0]["unfinished"]
    assert (
        len(json.loads(cli(f"tune {PROBLEM} --tile {FEW} --json", emulator=True))["candidates"])
        == 6
    )
    (finished,) = records(cli)
    assert "unfinished" not in finished
    cli(f"tune {PROBLEM} --tile {FEW} --again --budget 0.05", emulator=True)
    assert records(cli) == [finished]


def test_a_result_takes_the_place_of_an_impossible_pin(cli, tmp_path):
    cli(f"records pin {PROBLEM}", emulator=True)
    cli(f"tune {PROBLEM} --report pinned.html", emulator=True)
    assert "Bars are" not in (tmp_path / "pinned.html").read_text()
    pin = records(cli)[0] | {"tiling": "999x999"}
    (tmp_path / "cache/records.jsonl").write_text(json.dumps(pin))
    assert "replacing the pin" in cli(f"tune {PROBLEM} --tile {ONE}", emulator=True)
    assert chosen(cli) == records(cli)[0]["tiling"] != pin["tiling"]


def test_python_tunes_backward(cli):
    script = (
        "import flashgen; (r,) = flashgen.tune(pass_='backward', d=8, n=130, batch=1, heads=1, "
        "causal=[True], tile='128x128,fused=1,stages=2,kv_stages=1,late_fence=1,pingpong=0'); "
        "print(r.spec, r.outcome, r.microseconds > 0)"
    )
    settings = {"PYTHONPATH": str(BUILD.parent / "python")}
    output = cli(f'-c "{script}"', emulator=True, program=sys.executable, **settings)
    assert "backward-bf16-d8-causal default True" in output


def test_stored_records_open_whole_and_merge(cli, tmp_path):
    fixture = (BUILD.parent / "tests/fixtures/v1.jsonl").read_text()
    expected = [json.loads(line) for line in fixture.splitlines()]
    retyped = "\ufeff" + fixture.replace("\n", "\r\n \r\n").replace('"tiling"', '"Tiling"')
    (tmp_path / "retyped.jsonl").write_bytes(retyped.encode())
    cli("records import retyped.jsonl retyped.jsonl")
    assert records(cli) == expected

    pinned = expected[0] | {"tiling": "64x32", "pinned": True}
    shouted = pinned | {"spec": pinned["spec"].upper()}
    (tmp_path / "pinned.jsonl").write_text(json.dumps(shouted))
    cli("records import pinned.jsonl retyped.jsonl")
    assert sorted(records(cli), key=str) == sorted([shouted, *expected[1:]], key=str)


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"tilling": "64x64"}, 2, "bad.jsonl:3: there is no key 'tilling'"),
        ({"len_q": "long"}, 2, "bad.jsonl:3: len_q must be a whole number"),
        ({"len_k": 4096}, 2, "len_k is 4096, which names no class; the class of that size is 8192"),
        ({"tiling": "fast"}, 2, "tiling is 'fast'"),
        ({"schema": 2, "new": 1}, 1, "has schema 2"),
    ],
)
def test_a_bad_record_stops_the_whole_import(cli, tmp_path, change, status, words):
    good = (BUILD.parent / "tests/fixtures/v1.jsonl").read_text().splitlines()[0]
    (tmp_path / "bad.jsonl").write_text(f"{good}\n\n{json.dumps(json.loads(good) | change)}\n")
    assert words in cli("records import bad.jsonl", status)
    assert records(cli) == []


def test_python_can_stop_a_run(cli):
    call = f"flashgen.tune(d=[8, 16, 24], n=130, batch=1, heads=1, tile='{ONE}', progress=sys.exit)"
    settings = {"PYTHONPATH": str(BUILD.parent / "python")}
    output = cli(f'-c "import flashgen, sys; {call}"', 1, True, sys.executable, **settings)
    assert "spec='forward-bf16-d8'" in output
    assert len(records(cli)) < 3


def test_missing_parts_are_named(cli):
    assert "FLASHGEN_NVRTC" in cli(f"tune {PROBLEM}", 1, emulator=True, FLASHGEN_NVRTC="/missing")
    assert "FLASHGEN_WORKER" in cli(f"tune {PROBLEM}", 1, emulator=True, FLASHGEN_WORKER="/missing")
