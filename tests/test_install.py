"""What scripts/install.sh says when the host lacks something. Nothing here installs a package."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent.parent / "scripts" / "install.sh"
# Each is run at the start of the interpreter, and takes one thing away from it.
LACKS = {
    "python3 and python3-venv": "import sys; sys.version_info = (3, 10, 12)",
    f"python3.{sys.version_info.minor}-venv": "import sys; sys.modules['ensurepip'] = None",
    "libatomic1": "import ctypes; ctypes.CDLL = lambda name: open('/missing/' + name)",
}


def install(folder, **variables):
    command, env = [SCRIPT, folder / "venv"], os.environ | variables
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 2 and not (folder / "venv").exists()
    (line,) = done.stderr.splitlines()
    return line


@pytest.mark.parametrize("package", LACKS)
def test_a_missing_part_gets_one_line_that_names_its_package(tmp_path, package):
    (tmp_path / "sitecustomize.py").write_text(LACKS[package])
    assert package in install(tmp_path, PYTHON=sys.executable, PYTHONPATH=str(tmp_path))


def test_a_missing_python_gets_one_line_too(tmp_path):
    assert "python3.99 is missing" in install(tmp_path, PYTHON="python3.99")
