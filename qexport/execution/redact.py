"""Keeps access tokens out of logs and messages."""

import configparser
import contextlib
import os
import re
from pathlib import Path

_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "QAI_HUB_API_TOKEN", "GITHUB_TOKEN")
_SHAPES = r"\bhf_[A-Za-z0-9]{20,}|(?<=Bearer )\S+|(?<=://)[^/\s@]+:[^/\s@]+(?=@)|(?<=Signature=)\S+"


def _secrets() -> list[str]:
    found = [os.environ.get(name, "") for name in _VARIABLES]
    client = configparser.ConfigParser(interpolation=None)
    with contextlib.suppress(configparser.Error, UnicodeError):
        default = os.path.expanduser(Path("~/.qai_hub/client.ini"))
        client.read(os.environ.get("QAIHUB_CLIENT_INI") or default)
        found += [section.get("api_token", "") for section in client.values()]
    return [secret.strip() for secret in found if len(secret.strip()) >= 6]


def redact(text: str) -> str:
    for secret in _secrets():
        text = text.replace(secret, "***")
    return re.sub(_SHAPES, "***", text)
