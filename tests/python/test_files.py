"""No command loses a file, whatever the slip and however the write fails."""

import os
import shutil
import stat
import subprocess

import pytest
from conftest import BUILD

FIXTURES = BUILD.parent / "tests/fixtures"
MANIFEST = "kernels { d = 8, n = 64 }\n"

# Each writes the file whose name follows, and compiles nothing.
WRITERS = {
    "pack": f"pack {FIXTURES}/v1.fgpack -o",
    "source": f"pack {FIXTURES}/v1.fgpack --c-symbol kernels -o",
    "records": "records export -o",
    "report": "tune --d 8,16,24,32,40,48 --budget 1e-9 --report",
}


@pytest.fixture(params=WRITERS)
def writer(request, tmp_path):
    (tmp_path / "cache").mkdir()
    shutil.copy(FIXTURES / "v1.jsonl", tmp_path / "cache/records.jsonl")
    return WRITERS[request.param]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def limited(cli, line, status=1, size=500, **settings):
    """Runs the command as under `ulimit -f`."""
    return cli(f"--fsize={size} {BUILD}/flashgen {line}", status, True, "prlimit", **settings)


@pytest.mark.parametrize("name", ["folder/old", "link", "link-to-link"])
def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(cli, tmp_path, writer, name):
    (tmp_path / "folder").mkdir()
    (tmp_path / "link").symlink_to("folder/old")
    (tmp_path / "link-to-link").symlink_to(tmp_path / "link")
    cli(f"{writer} {name}", emulator=True)
    before = contents(tmp_path)
    assert len(before[tmp_path / "folder/old"]) > 500
    assert f"cannot write {name}: File too large" in limited(cli, f"{writer} {name}")
    assert contents(tmp_path) == before
    assert (tmp_path / "link").is_symlink()


def test_a_file_keeps_its_mode_and_a_new_one_follows_the_umask(cli, tmp_path, writer):
    cli(f"{writer} out", emulator=True)
    (tmp_path / "plain").touch()
    assert (tmp_path / "out").stat().st_mode == (tmp_path / "plain").stat().st_mode
    for mode in 0o600, 0o664:
        (tmp_path / "out").chmod(mode)
        cli(f"{writer} out", emulator=True)
        assert stat.S_IMODE((tmp_path / "out").stat().st_mode) == mode


@pytest.mark.parametrize("name", ["model.lua", "notes", "main.c", "link.fgpack"])
def test_a_file_of_another_kind_is_never_replaced(cli, tmp_path, writer, name):
    for text in "model.lua", "notes", "main.c":
        (tmp_path / text).write_text(MANIFEST)
    (tmp_path / "link.fgpack").symlink_to("model.lua")
    assert f"will not overwrite {name}" in cli(f"{writer} {name}", 2, emulator=True)
    assert (tmp_path / name).read_text() == MANIFEST


@pytest.mark.parametrize(
    "line",
    [
        "pack -o m.lua",
        "pack -o m.lua m.lua",
        "pack -o m.fgpack ./m.fgpack",
        "pack -o m.fgpack --variant m.fgpack",
        "tune --report m.html m.html",
        "pack -o cache/records.jsonl m.lua",
        "records export -o app.fgpack",
    ],
)
def test_a_slip_is_refused_before_any_work(cli, tmp_path, line):
    (tmp_path / "cache").mkdir()
    for name in "m.lua", "m.fgpack", "m.html":
        (tmp_path / name).write_text(MANIFEST)
    shutil.copy(FIXTURES / "v1.jsonl", tmp_path / "cache/records.jsonl")
    shutil.copy(FIXTURES / "v1.fgpack", tmp_path / "app.fgpack")
    before = contents(tmp_path)
    assert "will not overwrite" in cli(line, 2, emulator=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("line", ["pack --d 8 -o", "tune --d 8 --report"])
@pytest.mark.parametrize(("name", "why"), [("no/x", "No such file"), (".", "Is a directory")])
def test_an_output_that_cannot_be_written_is_refused_before_any_work(
    cli, tmp_path, line, name, why
):
    assert f"cannot write {name}: {why}" in cli(f"{line} {name}", 1, emulator=True)
    assert list(tmp_path.iterdir()) == []


def test_pipes_and_standard_output_are_written_in_place(cli, tmp_path):
    cli(f"records import {FIXTURES}/v1.jsonl")
    records = cli("records")
    os.mkfifo(tmp_path / "pipe")
    with subprocess.Popen(["cat", tmp_path / "pipe"], stdout=subprocess.PIPE, text=True) as reader:
        cli("records export -o pipe")
        assert reader.communicate()[0] == records
    (tmp_path / "all").write_text("earlier\n")
    cli(f"-c '{BUILD}/flashgen records export -o /dev/stdout >> all'", program="sh")
    assert (tmp_path / "all").read_text() == "earlier\n" + records


def test_no_records_do_not_replace_an_earlier_export(cli, tmp_path):
    shutil.copy(FIXTURES / "v1.jsonl", tmp_path / "mine.jsonl")
    assert "there are no records" in cli("records export -o mine.jsonl", 1)
    assert (tmp_path / "mine.jsonl").read_text() == (FIXTURES / "v1.jsonl").read_text()


def test_a_shared_store_keeps_its_link_and_its_mode(cli, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/records.jsonl").symlink_to("../shared.jsonl")
    cli("records pin --d 8", emulator=True)
    (tmp_path / "shared.jsonl").chmod(0o644)
    before = contents(tmp_path)
    assert "File too large" in limited(cli, f"records import {FIXTURES}/v1.jsonl")
    assert contents(tmp_path) == before
    cli(f"records import {FIXTURES}/v1.jsonl")
    assert (tmp_path / "shared.jsonl").read_text().count("\n") == 3
    assert stat.S_IMODE((tmp_path / "shared.jsonl").stat().st_mode) == 0o644


def test_the_usage_log_spoils_neither_a_pack_nor_itself(cli, tmp_path):
    shutil.copy(FIXTURES / "v1.fgpack", tmp_path / "app.fgpack")
    (tmp_path / "used.lua").write_text(MANIFEST)
    before = contents(tmp_path)
    line, packs = "compile --d 64 --causal", {"FLASHGEN_PACKS": "app.fgpack"}
    refusal = cli(line, 1, emulator=True, FLASHGEN_USAGE_LOG="app.fgpack", **packs)
    assert "app.fgpack: it is not a UTF-8 text file" in refusal
    assert "File too large" in limited(cli, line, size=40, FLASHGEN_USAGE_LOG="used.lua", **packs)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("line", "words"),
    [("records import", "at most 32 MiB"), ("emit --variant", "65536"), ("pack -o x", "64 MB")],
)
def test_reading_stops_at_the_limit(cli, tmp_path, line, words):
    with (tmp_path / "large").open("wb") as large:
        large.truncate(1 << 40)
    for name in "large", "/dev/zero":
        refusal = cli(f"{line} {name}", 2)
        assert f"{name} is too large" in refusal
        assert words in refusal
