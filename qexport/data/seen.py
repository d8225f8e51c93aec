"""Turns chats about pictures into the ids and the tiles that the later stages read."""

import json
from collections.abc import Sequence
from pathlib import Path

from safetensors.numpy import save_file

from qexport.cache.digests import identity
from qexport.config.schema import BUILTIN, Config
from qexport.data.pictures import asked_about, picture_files
from qexport.data.prepared import PICTURE_FILES, TILES_FILE
from qexport.data.windows import Window
from qexport.errors import InputError
from qexport.model.tiling import Tiles, Tiling
from qexport.text.chat import Chat, ChatFormat
from qexport.text.pictures import MARK, Viewer, pictures_of

# A tile costs as much as a thousand tokens of a small decoder, so these limit the work.
_CALIBRATION_PICTURES = 12
_QUESTION = "Qzqx7 asked"  # a text that no template holds
_SCORED_PICTURES, _FEWEST_SCORED, _SCORED_TILES = 8, 2, 24


class Seen:
    """Keeps the tiles of all that it has been shown."""

    def __init__(self, config: Config, chat_format: ChatFormat, tiling: Tiling | None) -> None:
        self._config, self._viewer = config, Viewer(chat_format, tiling)
        self._at_a_glance = Viewer(chat_format, tiling and tiling.limited(1))
        self._tiles: Tiles = {}
        self._files: set[Path] = set()

    def ids(self, chat: Chat, key: str, ask: bool = True, whole: bool = True) -> Window:
        """Give a chat's ids. If not `whole`, each picture is a single tile."""
        try:
            shown = (self._viewer if whole else self._at_a_glance).show(chat, ask)
        except InputError as error:
            raise InputError(f"{key}: {error}") from None
        self._tiles |= shown.tiles
        self._files |= {own for own in pictures_of(chat) if isinstance(own, Path)}
        return shown.ids

    def calibration(self, of_records: Sequence[Chat]) -> list[Window]:
        """Give the windows to calibrate on. Only the first has all of its tiles."""
        key, chats = self._chats("calibration", of_records, _CALIBRATION_PICTURES)
        return [
            self.ids(chat, key, ask=chat.messages[-1]["role"] != "assistant", whole=not number)
            for number, chat in enumerate(chats)
        ]

    def held_out(self, of_records: Sequence[Chat]) -> list[Window]:
        """Give the prompts whose answers are scored."""
        (key, chats), before = (
            self._chats("evaluation", of_records, _SCORED_PICTURES),
            len(self._tiles),
        )
        prompts: list[Window] = []
        for chat in chats:
            if len(prompts) >= _FEWEST_SCORED and len(self._tiles) - before >= _SCORED_TILES:
                break
            asked = next(n for n, turn in enumerate(chat.messages, 1) if turn.get("pictures"))
            prompts.append(self.ids(Chat(chat.messages[:asked], chat.tools), key))
        return prompts

    def first_turn(self) -> list[str]:
        """Give a first turn's text before a picture, between it and the question, and after."""
        turn = {"role": "user", "content": MARK + _QUESTION, "pictures": [b""]}
        before, rest = self._viewer.around_pictures(Chat([turn]), ask=True)
        return [before, *rest.partition(_QUESTION)[::2]]

    def _chats(self, section: str, of_records: Sequence[Chat], most: int) -> tuple[str, list[Chat]]:
        """Choose evenly among the user's pictures or, if there are none, the built-in ones."""
        name, key = getattr(self._config, section).images, f"{section}.images"
        if of_records and name == BUILTIN:
            key, chats = f"{section}.data", list(of_records)
        else:
            chats = [*of_records, *asked_about(picture_files(name, key))]
        count = min(most, len(chats))
        return key, [chats[number * len(chats) // count] for number in range(count)]

    def save(self, folder: Path) -> None:
        save_file({str(key): tile for key, tile in self._tiles.items()}, folder / TILES_FILE)
        read = {str(file): identity(file) for file in sorted(self._files)}
        (folder / PICTURE_FILES).write_text(json.dumps(read))
