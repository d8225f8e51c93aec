#!/usr/bin/env bash
# Pushes a bundle and Qualcomm's runtime to an Android phone, and answers the sample prompt.
# It has NOT been run on a device. docs/deployment.md says where the runtime comes from.
#
#   scripts/adb_smoke.sh BUNDLE QAIRT_SDK
set -euo pipefail
bundle=$(realpath "${1:?usage: $0 BUNDLE QAIRT_SDK}")
sdk=$(realpath "${2:?usage: $0 BUNDLE QAIRT_SDK}")
device=/data/local/tmp/qexport

field() {
    python3 -c 'import json, sys; print(json.load(open(sys.argv[1]))[sys.argv[2]])' \
        "$bundle/manifest.json" "$1"
}
arch=$(field htp_arch)
found=$(adb shell getprop ro.soc.model | tr -d '\r')
echo "The bundle is for $(field soc) (HTP $arch) and QAIRT $(field qairt_version); the phone has $found."

android=$sdk/lib/aarch64-android
runtime=(
    "$sdk/bin/aarch64-android/genie-t2t-run"
    "$android"/lib{Genie,QnnHtp,QnnSystem,QnnHtpNetRunExtensions,"QnnHtp${arch^^}Stub"}.so
    "$sdk/lib/hexagon-$arch/unsigned/libQnnHtp${arch^^}Skel.so"
)
for file in "${runtime[@]}"; do
    [ -f "$file" ] || { echo "$file is missing. Give the QAIRT SDK's top folder." >&2; exit 2; }
done

adb shell mkdir -p "$device"
adb push "$bundle/." "${runtime[@]}" "$device"
adb shell "cd $device && chmod +x genie-t2t-run &&
    LD_LIBRARY_PATH=$device ADSP_LIBRARY_PATH=$device \
    ./genie-t2t-run -c genie_config.json --prompt_file sample_prompt.txt"
