"""Config overrides and accuracy thresholds that several test modules use."""

from qexport.qairt import is_newer
from qexport.qnn.backends import local

COARSE = ["quantizer.preset=w4a16", "quantizer.rounding=nearest"]
UNSHARED = "target.weight_sharing=false"
RIGHT_DB, WRONG_DB = 22, 15  # of Genie's logits against transformers'
FAMILY_OF = {
    "SmolLM2": "llama",
    "Llama-3": "llama3",
    "Phi-4": "phi3",
    "Qwen3-": "qwen3",
    "gemma-3": "gemma3",
    "granite-4": "granite4",
    "a400m": "granitemoe",
    "Ministral-3": "ministral3",
    "Olmo-3": "olmo3",
    "LFM2": "lfm2",
    "Qwen3.5": "qwen3_5",
    "gemma-4": "gemma4",
}
EIGHT_BITS = "quantizer.kv_cache.bits=8"
QUICK = ["evaluation.tokens=0", "target.verify=false"]

# Genie 2.53 and its compiler mend some faults that the tests use as negative controls.
IS_MENDED = not is_newer("2.53", local.qairt_version() or "")
