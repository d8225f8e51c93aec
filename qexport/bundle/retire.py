"""Moves an earlier run's bundles out of an output whose list of chips no longer has them."""

import itertools
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from qexport.bundle.index import INDEX_FILE
from qexport.bundle.publish import previous_manifest


def retire_others(output: Path, chips: Collection[str]) -> Iterator[str]:
    """Remove the bundles of chips that are no longer listed, and yield a warning for each.

    Otherwise they could be shipped as if they held the current model.
    """
    inside = sorted(path for path in output.iterdir() if path.name not in (*chips, INDEX_FILE))
    stale = {
        path: [path]
        for path in inside
        if not path.name.startswith(".") and path.is_dir() and previous_manifest(path)
    }
    if previous_manifest(output):  # from when the config named a single chip
        stale[output] = [path for path in inside if path not in stale]
    for bundle, paths in stale.items():
        names = (f"{bundle.name}{f'-{n}' * (n > 1)}" for n in itertools.count(1))
        places = (output.with_name(f"{output.name}.removed") / name for name in names)
        place = next(place for place in places if not place.exists())
        (place if bundle == output else place.parent).mkdir(parents=True, exist_ok=True)
        for path in paths:
            shutil.move(path, place)
        yield f"{bundle} held an earlier run's bundle, for no chip listed now. It is in {place}."
