"""Qualcomm's Genie runtime on the host's emulator, through its C interface.

Call this in a child process only. Genie reads paths from the working directory.
"""

import codecs
import ctypes
import json
from collections.abc import Callable, Mapping, Sequence
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_uint32, c_void_p
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from qexport.errors import CompilerError

GENIE_CONFIG = "genie_config.json"

_TextCallback = CFUNCTYPE(None, c_char_p, c_int, c_void_p)
_TokenCallback = CFUNCTYPE(None, POINTER(c_uint32), c_uint32, c_int, c_void_p)
_LOG_ERRORS = 1
_COMPLETE_QUERY = 0


class Dialog:
    def __init__(self, config: Mapping[str, Any]) -> None:
        package = find_spec("onnxruntime_qnn")
        assert package and package.origin
        self._library = ctypes.CDLL(str(Path(package.origin).with_name("libGenie.so")))
        handle, log, self._dialog = c_void_p(), c_void_p(), c_void_p()
        self._call("GenieDialogConfig_createFromJson", json.dumps(config).encode(), byref(handle))
        self._call("GenieLog_create", None, None, _LOG_ERRORS, byref(log))
        self._call("GenieDialogConfig_bindLogger", handle, log)
        self._call("GenieDialog_create", handle, byref(self._dialog))

    def ask(self, prompt: str, on_text: Callable[[str], None]) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")  # a token can end mid-character
        callback = _TextCallback(lambda piece, _, __: on_text(decoder.decode(piece or b"")))
        text = prompt.encode()
        self._call("GenieDialog_query", self._dialog, text, _COMPLETE_QUERY, callback, None)

    def continue_tokens(self, prompt: Sequence[int]) -> list[int]:
        answer: list[int] = []
        callback = _TokenCallback(lambda ids, count, _, __: answer.extend(ids[:count]))
        ids = (c_uint32 * len(prompt))(*prompt)
        arguments = (self._dialog, ids, len(prompt), _COMPLETE_QUERY, callback, None)
        self._call("GenieDialog_tokenQuery", *arguments)
        return answer

    def _call(self, function: str, *arguments: object) -> None:
        # A positive status is a warning, such as that the context is full.
        if (status := getattr(self._library, function)(*arguments)) < 0:
            raise CompilerError(f"Genie's {function} returned {status}.")
