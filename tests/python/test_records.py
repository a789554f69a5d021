"""A tuning record is used, or refused, or its user is told why it is not."""

import json
import random

import pytest

PROBLEM = "--d 8 --n 130 --batch 1 --heads 1 --causal"
PIN = {"schema": 1, "gpu": "CPU twin", "arch": "sm_90a", "spec": "forward-bf16-d8-causal"}
PIN |= {"len_q": 512, "len_k": 512, "rows": 32768, "group": 1, "tiling": "64x48", "pinned": True}
ODD = [
    {"arch": "sm_90"},
    {"arch": " SM_90A\t"},
    {"gpu": " cpu\u00a0 twin "},
    {"gpu": "\ufeffCPU\u202ftwin\u200b"},
    {"spec": "\u00a0Forward-BF16-d8-causal "},
    {"tiling": " 64x48\u00a0"},
    {"schema": 1.0, "len_q": 512.0, "digest": None, "microseconds": None},
]
USELESS = [
    ({"arch": "hopper"}, "arch is 'hopper'"),
    ({"arch": "sm_70"}, "arch is 'sm_70'"),
    ({"arch": ""}, "arch is empty"),
    ({"gpu": " "}, "gpu is empty"),
    ({"gpu": "CPU\u2011twin"}, "gpu has a typographic dash (U+2011)"),
    ({"spec": "forward-bf16-d8-casual"}, "'forward-bf16-d8-casual', which names no kernel"),
    ({"spec": "forward-bf16-d8-packed-causal"}, "'forward-bf16-d8-causal-packed' would"),
    ({"spec": "forward-bf16-d8-deterministic"}, "names no kernel"),
    ({"spec": "forward-bf16-d8-0123456789abcde"}, "names no kernel"),
    ({"spec": "forward-bf16-d100"}, "head_dim is 100"),
    ({"spec": "forward-bf16-d8-invariant"}, "batch-invariant plans take no tiling"),
    ({"len_q": 16}, "without a KV cache, the first class is 64"),
    ({"tiling": "999x999"}, "tiling is '999x999'"),
    ({"tiling": "64x48,stage=2"}, "there is no knob 'stage'"),
    ({"spec": "forward-bf16-d8-0123456789abcdef", "tiling": "999x999"}, "tiling is '999x999'"),
]


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@pytest.fixture
def store(tmp_path):
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache/records.jsonl"


@pytest.fixture
def take_in(cli, tmp_path):
    def run(text, status=0):
        (tmp_path / "new.jsonl").write_text(text)
        return cli("records import new.jsonl", status, emulator=True)

    return run


def planned(cli, flags=PROBLEM):
    """The tile of a plan."""
    return cli(f"emit {flags}", emulator=True).split(", tiling ")[1].split(",")[0]


@pytest.mark.parametrize("change", ODD, ids=str)
def test_odd_spellings_are_used_whether_imported_or_stored(cli, store, take_in, change):
    store.write_text(lines(PIN | change))
    assert planned(cli) == "64x48"
    assert json.loads(cli("records export")) == PIN | change
    store.write_text(lines(PIN | {"tiling": "64x32"}))
    assert take_in(lines(PIN | change)) == "imported 1 of 1 records from new.jsonl\n"
    assert planned(cli) == "64x48"
    assert cli("records export").lower() == lines(PIN).lower()


@pytest.mark.parametrize(("change", "words"), USELESS, ids=[words for _, words in USELESS])
def test_what_no_plan_could_use_is_refused_but_still_opens(cli, store, take_in, change, words):
    store.write_text(lines(PIN))
    refusal = take_in(lines(PIN | {"tiling": "64x32"}, PIN | change), 2)
    assert "new.jsonl:2: " in refusal
    assert words in refusal
    assert store.read_text() == lines(PIN)

    store.write_text(lines(PIN, PIN | change))
    assert cli("records export") == store.read_text()
    good, bad = map(json.loads, cli("records list --json").splitlines())
    assert (good["usable"], bad["usable"]) == (True, False)
    assert words in bad["objection"]
    assert planned(cli) == "64x48"


def test_the_record_of_any_problem_can_be_imported_elsewhere(cli, store, take_in, tmp_path):
    (tmp_path / "v.lua").write_text("function score(s, b, h, q, k) return s - abs(q - k) end")
    choices = [
        ["--pass backward --deterministic", "--pass decode --kv-dtype e4m3", "--kv-cache", ""],
        ["--d 16", "--d 192 --dv 128", "--d 64 --dtype fp16"],
        ["", "--causal --packed", "--family sm80", "--shared-limit 200000"],
        ["", "--features bias+window --bias-dtype fp32", "--features softcap+sinks"],
        ["", "--variant v.lua"],
    ]
    draw = random.Random(1)
    problems = [" ".join(map(draw.choice, choices)) for _ in range(24)]
    problems += "--pass append", "--pass merge", "--pass backward --features bias+bias_gradient"
    for flags in problems:
        cli(f"records pin {flags}", emulator=True)
    exported = cli("records export")
    store.unlink()
    assert "warning" not in take_in(exported)
    assert cli("records export") == exported


@pytest.mark.parametrize("damage", ['{"schema": 1, "gp', "\0\0", '{"schema": 2}', "[" * 20000])
def test_a_damaged_line_costs_no_other(cli, store, tmp_path, damage):
    other = PIN | {"gpu": "another"}
    store.write_text(f"{lines(other)}{damage}\n{lines(PIN)}")
    output = cli("records export -o out.jsonl")
    assert "leaving out " + str(store) + ":2: " in output
    assert "exported 2 records" in output
    assert (tmp_path / "out.jsonl").read_text() == lines(other, PIN)
    assert "3 records, 1 of them not used" in cli("records list")
    assert planned(cli) == "64x48"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (json.dumps(PIN, indent=2), "the line ends early"),
        (lines(PIN)[:30], "the line ends early"),
        ('"schema": 1,', "it begins with '\"'"),
        (lines(PIN).replace("}", "},"), "that is followed by ','"),
        (lines(PIN).replace('"gpu"', "“gpu”"), "a curly quote (U+201C)"),
        (lines(PIN | {"Tiling": "64x32"}), "tiling is given twice"),
    ],
)
def test_a_malformed_line_is_described_as_it_is(take_in, text, words):
    refusal = take_in(text, 2)
    assert words in refusal
    assert "]" not in refusal


def test_joined_files_import_whole(cli, take_in):
    both = PIN, PIN | {"gpu": "another"}
    take_in("".join("\ufeff" + lines(record) for record in both))
    assert cli("records export") == lines(*both)


def test_plans_warn_of_a_store_that_they_cannot_read(cli, store):
    store.write_text(lines(PIN).ljust((32 << 20) + 1))
    log = cli(f"emit {PROBLEM}", emulator=True, FLASHGEN_LOG="warning")
    assert f"all your tuning records: {store}: tuning records may take at most 32 MiB" in log
    store.unlink()
    store.mkdir()
    assert "Is a directory" in cli(f"emit {PROBLEM}", emulator=True, FLASHGEN_LOG="warning")


def test_the_debug_log_names_another_gpus_record(cli, store):
    store.write_text(lines(PIN | {"gpu": "CPU"}))
    log = cli(f"emit {PROBLEM}", emulator=True, FLASHGEN_LOG="debug")
    assert f"{store}:1: it is for the GPU 'CPU', not 'CPU twin'" in log


def test_of_two_stored_records_plans_take_the_one_that_an_import_would(cli, store):
    store.write_text(lines(PIN | {"arch": "sm_90", "tiling": "64x32"}, PIN))
    assert planned(cli) == "64x48"


def test_a_record_can_be_found_in_the_table_and_removed_once(cli, take_in):
    take_in(lines(PIN, PIN | {"gpu": "another"}))
    header, row, total = cli("records list twin d8").splitlines()
    assert header.split() == ["line", "gpu", "arch", "kernel", "shape", "state", "tiling"]
    assert row.split() == ["1", "CPU", "twin", "sm_90a", PIN["spec"], "pinned", "64x48"]
    assert total.startswith("1 records, 0 of them not used")
    assert "removed" in cli(f"records remove {PROBLEM}", emulator=True)
    assert "there is no record" in cli(f"records remove {PROBLEM}", 1, emulator=True)


@pytest.fixture
def tuned(cli, store):
    """A record from the tuner, whose search had one candidate."""
    source = cli(f"emit {PROBLEM} --tile 64x48", emulator=True)
    cli(f"tune {PROBLEM} --tile {source.split(', tiling ')[1].split()[0]}", emulator=True)
    return json.loads(store.read_text())


def test_an_import_says_what_it_leaves_out_and_keeps_what_works(cli, store, take_in, tuned):
    for change, words in (
        ({"nvrtc": 12090}, "it was measured with another NVRTC, 12.9"),
        ({"tiling": "64x32"}, "the kernel has changed"),
        ({"tiling": "999x999"}, "tiling is '999x999'"),
        ({"digest": ""}, "it has no nvrtc or no digest"),
    ):
        output = take_in(lines(tuned | change))
        assert f"no plan here will use new.jsonl:1: {words}" in output
        assert "imported 0 of 1" in output
        assert json.loads(store.read_text()) == tuned

    pin = PIN | {"tiling": "64x32"}
    for text, winner in (lines(pin, tuned), "new.jsonl:1"), (lines(tuned), f"{store}:1"):
        assert f"{winner} has the same GPU, kernel and shapes, and is pinned" in take_in(text)
        assert planned(cli) == "64x32"
    assert "leaving out new.jsonl:1: new.jsonl:2" in take_in(lines(pin, PIN))
    assert planned(cli) == "64x48"


def test_pack_says_what_is_tuned_and_why_a_record_is_not_used(cli, store, tuned):
    def pack(flags=PROBLEM, **settings):
        output = cli(f"pack -o app.fgpack {flags}", emulator=True, **settings)
        kernel = json.loads(cli("inspect app.fgpack --json"))
        assert f"{kernel['tuned']:d} of 1 kernels tuned" in output
        return kernel["tuned"], output

    assert pack()[0]
    assert "warning" not in pack(f"{PROBLEM} --gpu 'cpu twin '")[1]
    assert "1 of 2 kernels tuned" in cli("pack -o x --d 8 --n 130 --causal", emulator=True)
    passed = f"passing over the tuning record {store}:"
    for flags, settings, words in (
        (PROBLEM, {"EMULATOR_NVRTC_VERSION": "12090"}, "another NVRTC, 13.0, and this is 12.9"),
        (f"{PROBLEM} --gpu 'CPU tw1n'", {}, "it is for the GPU 'CPU twin', not 'CPU tw1n'"),
        (
            "--d 8 --n 400 --causal --batch 99 --heads 1",
            {},
            "a shape that is not being packed (b=1 h=1/1 n=130x130)",
        ),
        (f"{PROBLEM} --tile {tuned['tiling']}", {}, "the problem names its own tile"),
    ):
        is_tuned, output = pack(flags, **settings)
        assert not is_tuned
        assert output.count(passed) == 1
        assert words in output
    assert " stale " in cli("records list", emulator=True, EMULATOR_NVRTC_VERSION="12090")

    store.write_text(lines(tuned, PIN | {"gpu": "another"}, PIN | {"arch": "hopper"}) + "{")
    is_tuned, output = pack()
    assert is_tuned
    for words in "2: line 1 is used for that shape", "3: arch is 'hopper'", "4: the line ends":
        assert passed + words in output
