"""Translates the errors of Qualcomm's libraries into a cause and a remedy."""

import re
from collections.abc import Sequence

# The first pattern that the error or the log matches.
_KNOWN = (
    (
        r"signal: Killed|bad_alloc|out of memory",
        "the compiler ran out of memory or was killed",
        "Set --max-memory to what is really free, or raise target.splits.",
    ),
    (
        r"cannot open shared object|GLIBC\w*_[\d.]+' not found|No module named|Failed to load lib",
        "a library that the compiler needs is missing",
        "Reinstall onnxruntime-qnn, or use the Docker image, or set target.backend: aihub.",
    ),
    (
        r"vtcm|tcm size|not sufficiently tiled|requires .* bytes of TCM",
        "the graph does not fit the chip's tightly coupled memory, or the chip has less than asked",
        "Correct target.vtcm_mb, or lower target.prefill_length or target.context_length.",
    ),
    (
        r"soc.?model|Failed to create device|SetupBackend failed",
        "this QAIRT does not know the chip",
        "Check target.soc and its soc_model against `qexport socs`.",
    ),
    (
        r"fallback to CPU EP|validat\w+ .*fail|Failed to validate",
        "the chip does not support one of the graph's operations",
        "Try quantizer.preset: w8a16 with quantizer.kv_cache.bits: 8, or a newer target.soc.",
    ),
    (
        r"Failed to finalize",
        "the compiler could not schedule the graph",
        "Raise target.splits, or lower target.prefill_length or target.context_length.",
    ),
)


def diagnose(error: str, log: Sequence[str]) -> str:
    complaints = [line for line in log if re.search(r"(?i)error|<E>|\[E:|bad_alloc", line)]
    for pattern, cause, remedy in _KNOWN:
        if re.search(pattern, error + "".join(complaints), re.IGNORECASE):
            return f"Qualcomm's compiler failed: {cause}. {remedy}\n{error[:400]}"
    return (
        f"Qualcomm's libraries failed. {error[:400]}\n"
        "Try a higher target.splits or a lower target.context_length, and see the log."
    )
