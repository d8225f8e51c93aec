#!/bin/sh
# Creates a virtual environment with the pinned dependencies. Further arguments go to pip install.
#
#   scripts/install.sh FOLDER [PIP_ARGUMENT...]
#
# PYTHON         the interpreter, python3 by default
# TORCH_SOURCE   pip's options for finding torch. The default is PyTorch's index of CPU builds, and
#                an empty value takes the CUDA build from pip's usual index.
set -eu
folder=${1:?usage: $0 FOLDER [PIP_ARGUMENT...]}
shift
python=${PYTHON:-python3}
torch_source=${TORCH_SOURCE---index-url https://download.pytorch.org/whl/cpu}
requirements=$(dirname "$0")/../requirements.txt

fail() {
    echo "$1" >&2
    exit 2
}

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
    fail "$python is missing or older than 3.11. Install Python 3.11 to 3.13 (Debian 12 or Ubuntu 24.04: python3 and python3-venv), or name one with PYTHON=."
"$python" -c 'import ensurepip, venv' 2>/dev/null ||
    fail "$python has no venv module. Install it (Debian and Ubuntu: $("$python" -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])'))."
if [ "$(uname -sm)" = "Linux x86_64" ]; then
    "$python" -c 'import ctypes; ctypes.CDLL("libatomic.so.1")' 2>/dev/null ||
        fail "Qualcomm's compiler needs libatomic.so.1. Install it (Debian and Ubuntu: libatomic1; Fedora: libatomic)."
fi

"$python" -m venv "$folder"
if [ -n "$torch_source" ]; then
    # This step takes torch alone. The next one resolves its dependencies, at their pinned versions.
    # shellcheck disable=SC2086  # the source is several options
    "$folder/bin/pip" install --quiet --no-deps --retries 1 --timeout 15 $torch_source \
        "$(grep '^torch==' "$requirements")" >"$folder/torch-install.log" 2>&1 ||
        echo "torch's CPU build could not be installed ($folder/torch-install.log says why), so pip takes the CUDA build, which is several GB larger." >&2
fi
"$folder/bin/pip" install --quiet --requirement "$requirements" "$@"
