"""Makes metadata.json, which GenieX and Qualcomm's ChatApp read.

Earlier GenieX releases take their settings from genie_config.json, and later ones from here. So the
`geniex` section is derived from genie_config.json.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from qexport.config.schema import GENIEX
from qexport.genie.config import TOKEN_TABLE
from qexport.genie.interface import ENCODER_FILE, ENCODER_GRAPH
from qexport.genie.qwen_drivers import preprocessing
from qexport.genie.speculation import DIALOG_TYPE
from qexport.model.vision import VisionSpec

METADATA_FILE = "metadata.json"


def metadata(
    manifest: Mapping[str, Any],
    dialog: Mapping[str, Any],
    chat_template: Mapping[str, str],
    vision: VisionSpec | None,
) -> dict[str, Any]:
    graphs, for_geniex = manifest["graphs"], GENIEX in manifest["runtimes"]
    bits = manifest["config"]["quantizer"]["weights"]["bits"]
    vision = vision if for_geniex else None
    pictures: dict[str, Any] = {"supports_vision": bool(vision)}
    pictures |= {"vision_preprocessing": preprocessing(vision)} if vision else {}
    common: dict[str, Any] = {
        "model_id": _model_id(dialog, vision),
        "model_name": manifest["model"].rpartition("/")[2],
        "runtime": "geniex_qairt" if for_geniex else "genie",
        "precision": f"w{bits}a16",
        "tool_versions": {"qairt": manifest["qairt_version"]},
        # If no graph is listed, GenieX rejects the bundle, which it would otherwise run
        # incorrectly.
        "model_files": {
            ENCODER_FILE if name == ENCODER_GRAPH else name: _ports(graph)
            for name, graph in graphs.items()
            if for_geniex
        },
        "genie": {
            "chat_template": dict(chat_template),
            "context_lengths": manifest["context_lengths"],
            **pictures,
        },
    }
    return common | {"geniex": _geniex(dialog) | pictures} if for_geniex else common


def _model_id(dialog: Mapping[str, Any], vision: VisionSpec | None) -> str:
    """Make the id by which GenieX chooses a driver. Llama's is the plain one, for any decoder."""
    plain = "gemma_4" if TOKEN_TABLE in dialog else "llama_v3"
    return f"{vision.model_type if vision else plain}_qexport" + "_ssd" * (DIALOG_TYPE in dialog)


def _ports(graph: Mapping[str, Any]) -> dict[str, Any]:
    def described(port: Mapping[str, Any]) -> dict[str, Any]:
        tensor = {"shape": port["shape"], "dtype": port["dtype"]}
        if not (encoding := port["encoding"]):
            return tensor
        return tensor | {"quantization_parameters": _picked(encoding, ("scale", "zero_point"))}

    sides = _picked(graph, ("inputs", "outputs")).items()
    return {side: {name: described(port) for name, port in ports.items()} for side, ports in sides}


def _geniex(dialog: Mapping[str, Any]) -> dict[str, Any]:
    context, model = dialog["context"], dialog["engine"]["model"]
    rope, stops = model["positional-encoding"], context["eos-token"]
    sampler = _picked(dialog.get("sampler", {}), ("seed", "temp", "top-k", "top-p"))
    section = {
        "dialog_type": dialog["type"],
        "ctx_bins": model["binary"]["ctx-bins"],
        "context": {
            "max_context_length": context["size"],
            "bos_token": context["bos-token"],
            "eos_token": stops if isinstance(stops, list) else [],
        },
        "sampler": _underscored(sampler) | _picked(dialog.get("sampler", {}), ("token-penalty",)),
        "positional_encoding": {
            "rope_theta": rope["rope-theta"],
            "rope_scaling": _underscored(rope.get("rope-scaling", {"rope-type": "default"})),
        },
    }
    tables = _picked(dialog, ("embedding", TOKEN_TABLE)).items()
    keys = ("lut-path", "size", "datatype", "quant-param")
    return section | _underscored({name: _underscored(_picked(t, keys)) for name, t in tables})


def _picked(section: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: section[key] for key in keys if key in section}


def _underscored(section: Mapping[str, Any]) -> dict[str, Any]:
    return {key.replace("-", "_"): value for key, value in section.items()}
