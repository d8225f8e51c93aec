#!/usr/bin/env bash
# Installs qexport as a user would, in each documented way, and exports a model with each: the
# README's `make run` in a fresh clone, a wheel, and a git URL. All take torch from pip's usual
# index, which on PyPI is the CUDA build, so each needs about 7 GB. Only committed files are seen.
#
#   scripts/check_install.sh [PYTHON...]    # by default python3.11, python3.12 and python3.13
#
# Every interpreter runs `make run`, and the last one also installs the wheel and the git URL.
set -euo pipefail
[ $# -gt 0 ] || set -- python3.11 python3.12 python3.13
checkout=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export QEXPORT_CACHE_DIR=$work/trial/cache

new_trial() {
    cd "$work" && rm -rf trial && mkdir trial && cd trial
}

finish_trial() {
    .venv/bin/pip check
    .venv/bin/qexport inspect out/llama
    echo "$1: ok, with $(.venv/bin/python -V) and torch $(.venv/bin/python -c 'import torch; print(torch.__version__)')"
}

install_package() {
    new_trial
    "$python" -m venv .venv
    .venv/bin/pip install --quiet --constraint "$checkout/requirements.txt" "$1"
    .venv/bin/qexport init HuggingFaceTB/SmolLM2-135M-Instruct --output model.yaml
    .venv/bin/qexport run model.yaml --set output=out/llama
    finish_trial "$1"
}

for python in "$@"; do
    new_trial
    git clone --quiet "$checkout" .
    make run PYTHON="$python" TORCH_SOURCE=
    finish_trial "make run"
done
.venv/bin/pip wheel --quiet --no-deps --wheel-dir "$work/dist" .
install_package "$(echo "$work"/dist/qexport-*.whl)"
install_package "git+file://$checkout"
