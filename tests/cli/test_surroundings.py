"""The command with closed streams, on Windows, and on a manifest that vouches for nothing."""

import hashlib
import json
import os
import platform
import subprocess
import sys

import pytest

from qexport import host
from qexport.cli.inspect import inspect
from qexport.errors import InputError
from qexport.qnn.backends import local

QEXPORT = [sys.executable, "-m", "qexport"]
COMMANDS = [(["socs"], 0), (["socs", "--json"], 0), (["--help"], 0), (["cache", "prune"], 2)]


@pytest.mark.parametrize("closing", [">&-", "<&- >&- 2>&-"])
@pytest.mark.parametrize(("arguments", "code"), COMMANDS[1::2])
def test_closed_streams_change_no_exit_code(closing, arguments, code):
    command = ["sh", "-c", f'exec "$@" {closing}', "sh", *QEXPORT, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (code, False)


@pytest.mark.parametrize(("arguments", "code"), COMMANDS)
def test_a_pipe_that_nobody_reads_changes_no_exit_code(arguments, code):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert subprocess.run([*QEXPORT, *arguments], stdout=pipe, stderr=pipe).returncode == code


def test_windows_is_told_what_it_needs_and_not_sent_to_ai_hub(monkeypatch):
    script = (
        "import platform; platform.system = lambda: 'Windows'\n"
        "from qexport.cli.app import main; main()"
    )
    result = subprocess.run([sys.executable, "-c", script, "socs"], capture_output=True, text=True)
    assert (result.returncode, "WSL 2" in result.stderr) == (2, True)
    assert "aihub" not in result.stderr
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    host.require_posix()
    assert "--platform linux/amd64" in local.host_problem()


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"files": {}}, "lists no files"),
        ({"files": {}, "graphs": {}}, "lists no files"),
        ({"graphs": {}}, "lists no graphs"),
        ({"graphs": {"token": {"file": "b.bin"}}}, "no checksum for b.bin"),
    ],
)
def test_inspect_refuses_an_incomplete_manifest(tmp_path, change, fault):
    manifest = {
        "generator": "qexport",
        "format_version": 1,
        "graphs": {"token": {"file": "a.bin"}},
        "files": {"a.bin": {"bytes": 1, "sha256": hashlib.sha256(b"a").hexdigest()}},
    }
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | change))
    with pytest.raises(InputError, match=fault):
        inspect(tmp_path, as_json=True)
