"""The flags that several commands share, as Options."""

from pathlib import Path

from qexport.execution.session import Options
from qexport.units import parse_size


def make_options(
    cache_dir: Path | None,
    max_memory: str | None,
    jobs: int | None,
    device: str,
    until: str = "package",
    use_cache: bool = True,
    scheduler: str | None = None,
) -> Options:
    memory = None if max_memory is None else parse_size(max_memory, "--max-memory")
    return Options(until.lower(), cache_dir, use_cache, jobs, memory, device.lower(), scheduler)
