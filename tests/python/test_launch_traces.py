"""A pack of format 1 must make the very launches that flashgen 0.1.0 made of it.

That release built v1.traced.fgpack, whose cubins are empty, with `trace pack`. v1.traces.txt holds
the digests of what `trace` printed on it: every grid, tensor map and byte of every argument. To see
a difference, link tests/compat/trace.c to both libraries.
"""

import hashlib
import re
from pathlib import Path

from conftest import BUILD

FIXTURES = Path(__file__).parents[1] / "fixtures"
CALLS = 200


def digests(cli, pack, program=BUILD / "tests/trace"):
    settings = {"FLASHGEN_DRIVER": str(BUILD / "tests/librecorder.so"), "FLASHGEN_PACKS_ONLY": "1"}
    settings["FLASHGEN_PACKS"] = str(pack)
    lines = []
    for processors in "132", "14":
        trace = cli(str(CALLS), program=program, RECORDER_PROCESSORS=processors, **settings)
        for spec, calls in re.findall(r"^(\S+)\n((?: .*\n)+)", trace, re.MULTILINE):
            digest = hashlib.sha256(calls.encode()).hexdigest()[:16]
            lines.append(f"{spec} on {processors}: {calls.count('|')} launches, {digest}")
    return lines


def released():
    return (FIXTURES / "v1.traces.txt").read_text().splitlines()


def test_a_pack_of_the_first_format_launches_as_it_did(cli):
    assert digests(cli, FIXTURES / "v1.traced.fgpack") == released()


def test_so_does_the_same_pack_in_the_latest_format(cli, tmp_path):
    first = FIXTURES / "v1.traced.fgpack"
    cli(f"pack -o latest.fgpack {first} {first}")
    assert (tmp_path / "latest.fgpack").read_bytes()[8] == 2
    assert digests(cli, tmp_path / "latest.fgpack") == released()
