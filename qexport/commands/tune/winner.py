"""Writes the chosen recipe as a config of its own."""

import hashlib
import os
from pathlib import Path

import yaml

from qexport.bundle.private import path_places
from qexport.config.schema import Config
from qexport.errors import InputError
from qexport.files import write_text

_HEADER = (
    "# Written by `qexport tune`: the smallest recipe that it found to pass these gates.\n"
    "# It replaces this file only while the rest still has the checksum {checksum}.\n"
)


def _header(body: bytes) -> str:
    return _HEADER.format(checksum=hashlib.sha256(body).hexdigest()[:16])


def _is_unedited_result(file: Path) -> bool:
    content = file.read_bytes()
    body = content.split(b"\n", _HEADER.count("\n"))[-1]
    return content == _header(body).encode() + body


def check_destination(file: Path, source: Path) -> None:
    """Refuse to replace anything but an earlier result that nobody has edited."""
    if file.exists() and (
        file.samefile(source) or not file.is_file() or not _is_unedited_result(file)
    ):
        raise InputError(
            f"--output: {file} is the config being tuned, or is not an unedited result of `qexport "
            "tune`, and would be lost. Move it away, or give another name with --output. Trials "
            "that have finished are in the cache."
        )
    folder = next(parent for parent in file.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"--output: {folder} is no folder that can be written. Choose another.")


def write_config(config: Config, file: Path) -> None:
    """Write the keys that were set. A path below the file's folder is given from there."""
    values = config.model_dump(mode="json", exclude_unset=True)
    for dotted, section, key in path_places(values):
        start = Path.cwd() if dotted == "output" else file.absolute().parent
        if (path := Path(section[key])).is_relative_to(start):
            section[key] = f"./{path.relative_to(start)}"
    rules = values["quantizer"].pop("rules", [])
    values["quantizer"] |= {"rules": [_OneLine(rule) for rule in rules]} if rules else {}
    file.parent.mkdir(parents=True, exist_ok=True)
    text = yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
    write_text(file, _header(text.encode()) + text)


class _OneLine(dict[str, object]):
    pass


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


_Dumper.add_representer(
    _OneLine, lambda dumper, rule: dumper.represent_mapping("tag:yaml.org,2002:map", rule, True)
)
