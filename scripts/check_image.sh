#!/usr/bin/env bash
# Builds the image with buildah, which needs no Docker engine, and exports a model inside it as a
# user that the image has never heard of. Run it as root, on a folder that anyone may read.
#
#   scripts/check_image.sh MODEL_FOLDER
#
# BASE_IMAGE     a local image to build on; by default one is made with debootstrap
# TORCH_WHEELS   a folder with a CPU wheel of torch, in place of the Dockerfile's default source
set -euo pipefail
model=$(realpath "${1:?usage: $0 MODEL_FOLDER}")
cd "$(dirname "$0")/.."
export BUILDAH_ISOLATION=chroot STORAGE_DRIVER=vfs
work=$(mktemp -d)
container=
trap '[ -z "$container" ] || buildah rm "$container" >/dev/null; rm -rf "$work"' EXIT

base=${BASE_IMAGE:-localhost/qexport-base}
if [ -z "${BASE_IMAGE:-}" ] && ! buildah inspect --type image "$base" >/dev/null 2>&1; then
    container=$(buildah from --platform linux/amd64 scratch)
    root=$(buildah mount "$container")
    debootstrap --arch=amd64 --variant=minbase --include=python3,python3-venv,ca-certificates \
        bookworm "$root"
    rm -rf "$root"/var/cache/apt/archives/*.deb "$root"/var/lib/apt/lists/*
    buildah commit --rm "$container" "$base"
    container=
fi

options=(--platform linux/amd64 --pull-never --build-arg "BASE_IMAGE=$base" --tag localhost/qexport)
if [ -n "${TORCH_WHEELS:-}" ]; then
    options+=(--volume "$(realpath "$TORCH_WHEELS"):/wheels:ro")
    options+=(--build-arg "TORCH_SOURCE=--no-index --find-links /wheels")
fi
if [ -n "${PIP_CERT:-}" ]; then  # a mirror with its own authority, trusted during the build only
    options+=(--volume "$PIP_CERT:/etc/ssl/certs/ca-certificates.crt:ro")
fi
buildah build "${options[@]}" .

install -d -m 777 "$work/cache" "$work/work"
container=$(buildah from --platform linux/amd64 --pull-never localhost/qexport)
inside() {
    buildah run --user 12345:12345 --volume "$work/cache:/cache" --volume "$work/work:/work" \
        --volume "$model:/model:ro" "$container" -- qexport "$@"
}
inside init /model --output model.yaml
inside run model.yaml
inside inspect out/model
buildah images localhost/qexport
