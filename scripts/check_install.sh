#!/usr/bin/env bash
# Installs qexport from a wheel and from a git URL, each in a clean environment outside the
# checkout, and does the main job with each. The git URL sees committed files only.
#
#   scripts/check_install.sh [MODEL]
set -euo pipefail
model=${1:-HuggingFaceTB/SmolLM2-135M-Instruct}
[ ! -d "$model" ] || model=$(realpath "$model")
checkout=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

check() {
    mkdir "$work/$1" && cd "$work/$1"
    python3 -m venv venv
    venv/bin/pip install --quiet --constraint "$checkout/requirements.txt" "$2"
    venv/bin/qexport init "$model" --output model.yaml
    venv/bin/qexport run model.yaml --cache-dir cache
    venv/bin/qexport inspect out/*
    echo "Installed from $1: ok"
}

git clone --quiet "$checkout" "$work/source"
python3 -m pip wheel --quiet --no-deps --wheel-dir "$work/dist" "$work/source"
check wheel "$(echo "$work"/dist/qexport-*.whl)"
check git "git+file://$checkout"
