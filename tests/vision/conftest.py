import functools

import pytest

from tests.vision.tiny_towers import save_tower


@pytest.fixture(scope="session")
def tower(tmp_path_factory):
    """A tiny vision-language model on disk. Do not change it: copy it."""
    return functools.cache(lambda kind="idefics3": save_tower(kind, tmp_path_factory.mktemp(kind)))
