"""Pushes a bundle and Qualcomm's runtime to a phone, and tests them there."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from qexport.bundle.manifest import (
    ANSWER_FILE,
    bundles_in,
    check_files,
    inside,
    read_manifest,
    refuse_incomplete,
    refusing_damage,
)
from qexport.bundle.platforms import ON_PHONE, PLATFORMS
from qexport.bundle.reports import read_report
from qexport.cache.digests import hash_file
from qexport.commands.deploy import requirements
from qexport.commands.deploy.acceptance import (
    TEST_CONFIG,
    Outcome,
    expected_answers,
    greedy_config,
    run_test,
)
from qexport.commands.deploy.adb import Phone
from qexport.commands.deploy.requirements import Device
from qexport.errors import InputError
from qexport.files import read_json_object, write_json
from qexport.genie.config import GENIE_CONFIG

Digest = Callable[[Path], str]


@dataclass(frozen=True)
class Deployment:
    bundle: Path
    device: Device
    qairt: str  # the SDK's release
    pushed: list[str]
    warnings: list[str]
    test: Outcome
    long_test: Outcome | None = None  # of the prompt that spans several prefill steps

    @property
    def tests(self) -> list[Outcome]:
        return [self.test, *filter(None, [self.long_test])]


def deploy(folder: Path, sdk: Path, phone: Phone, say: Callable[[str, str], None]) -> Deployment:
    """`folder` may hold a bundle for each of several chips. `say` gets a label and a message."""
    manifests = {bundle: read_manifest(bundle) for bundle in bundles_in(folder)}
    device, digest = Device.of(phone), cache(hash_file)
    with refusing_damage(folder):
        bundle = max(manifests, key=lambda each: bool(device.runs(manifests[each])))
    with refusing_damage(bundle):
        manifest = manifests[bundle]
        files = _bundle_files(bundle, manifest, digest)
        requirements.refuse_device(device, manifest, memory := _memory_bytes(bundle))
        files |= requirements.sdk_files(sdk, manifest)
        qairt, expected = (
            requirements.sdk_release(sdk, manifest),
            expected_answers(bundle, manifest),
        )
    for warning in (warnings := list(requirements.device_warnings(device, manifest, memory))):
        say("Warning", warning)
    with tempfile.TemporaryDirectory() as scratch:
        files[TEST_CONFIG] = Path(scratch, TEST_CONFIG)
        write_json(files[TEST_CONFIG], greedy_config(read_json_object(bundle / GENIE_CONFIG)))
        there = phone.checksums([f"{ON_PHONE}/{name}" for name in files])
        pushed = [n for n, found in zip(files, there, strict=True) if found != digest(files[n])]
        for name in pushed:
            say("Pushing", name)
            phone.push(files[name], f"{ON_PHONE}/{name}")
    outcomes = (run_test(phone, wanted) for wanted in expected)
    return Deployment(bundle, device, qairt, pushed, warnings, *outcomes)


def _memory_bytes(bundle: Path) -> int:
    return max((each.device_memory_bytes for each in read_report(bundle).bundles), default=0)


def _bundle_files(bundle: Path, manifest: dict[str, Any], digest: Digest) -> dict[str, Path]:
    """List the files to push. A text file that the user edited goes as it is."""
    if "embedder" in manifest:
        raise InputError(
            f"{bundle} holds an embedding model, and `deploy` tests models that generate text. Its "
            "README.md has its acceptance test."
        )
    refuse_incomplete(bundle, manifest)
    if ANSWER_FILE not in manifest["files"]:
        raise InputError(f"{bundle} is from a release with no acceptance test. Export it again.")
    _refuse_other_platform(bundle, manifest)
    binaries, states = (
        {g["file"] for g in manifest["graphs"].values()},
        check_files(bundle, manifest, digest),
    )
    if damaged := [
        f"{name} ({state})"
        for name, state in states.items()
        if state == "missing" or (state != "ok" and name in binaries)
    ]:
        raise InputError(f"{bundle} is damaged: {', '.join(damaged)}. Export or copy it again.")
    paths = (inside(bundle, name) for name in states)
    return {path.relative_to(bundle).as_posix(): path for path in paths}


def _refuse_other_platform(bundle: Path, manifest: Mapping[str, Any]) -> None:
    if not manifest["config"]["target"]["runtime"]:
        raise InputError(
            f"Genie does not support {manifest['soc']}, so `deploy` cannot run {bundle}. "
            "Load its binaries with your own QNN code."
        )
    if not manifest["runs_in_genie"]:
        raise InputError(
            f"{bundle} is for GenieX alone, and `deploy` runs Genie. Follow its README.md, or "
            "export with target.runtime: genie."
        )
    if (platform := manifest["platform"]) != "android":
        raise InputError(
            f"{bundle} is for {PLATFORMS[platform].name}, and `deploy` is for Android. Follow its "
            "README.md, or export with target.platform: android."
        )
