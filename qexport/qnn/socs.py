"""The chips that qexport knows, and what each generation of the NPU can do."""

import re
from dataclasses import dataclass, replace

# The first HTP generation that has each feature.
BLOCK_WEIGHTS_ARCH = 69
WIDE_MATMUL_ARCH = 73  # 16-bit by 16-bit, for 16-bit weights or a 16-bit KV cache
_GENIE_ARCH = 73  # also the first that shares weights between graphs
_OLDER_WITH_GENIE = (39,)  # SA8295P, though it is v68
# The soc_models for which the compiler refuses float16.
WITHOUT_FLOAT16 = (30, 35, 45, 46, 58, 68, 70, 78, 85, 86, 93, 95, 96)

MAX_BINARY_BYTES = 2 << 30

# The chips for which the compiler has a cycle simulator. None is a phone's.
SIMULATED_SOC_MODELS = (52, 62, 72, 77)
_STAND_IN = "SA8775P"

PLATFORMS = ("android", "windows", "linux")


@dataclass(frozen=True)
class Soc:
    id: str
    name: str
    soc_model: int  # QNN's number for the chip
    htp_arch: int
    vtcm_mb: int | None  # None leaves it to the compiler
    aihub_device: str | None
    platform: str = "android"  # the operating system that the chip usually runs

    @property
    def has_genie(self) -> bool:
        """Tell whether Qualcomm's runtimes support the chip, and with them weight sharing."""
        return self.htp_arch >= _GENIE_ARCH or self.soc_model in _OLDER_WITH_GENIE


# fmt: off
SOCS = (
    Soc("SM7325", "Snapdragon 778G", 35, 68, None, None),
    Soc("SM7675", "Snapdragon 7+ Gen 3", 70, 73, 4, None),
    Soc("SM7750", "Snapdragon 7 Gen 4", 86, 73, None, "Snapdragon 7 Gen 4 QRD"),
    Soc("SM8350", "Snapdragon 888", 30, 68, 4, None),
    Soc("SM8450", "Snapdragon 8 Gen 1", 36, 69, 8, "Samsung Galaxy S22 5G"),
    Soc("SM8475", "Snapdragon 8+ Gen 1", 42, 69, 8, None),
    Soc("SM8550", "Snapdragon 8 Gen 2", 43, 73, 8, "Samsung Galaxy S23"),
    Soc("SM8635", "Snapdragon 8s Gen 3", 68, 73, None, None),
    Soc("SM8650", "Snapdragon 8 Gen 3", 57, 75, 8, "Samsung Galaxy S24"),
    Soc("SM8735", "Snapdragon 8s Gen 4", 85, 73, None, None),
    Soc("SM8750", "Snapdragon 8 Elite", 69, 79, 8, "Samsung Galaxy S25"),
    Soc("SM8845", "Snapdragon 8 Gen 5", 97, 81, None, None),
    Soc("SM8850", "Snapdragon 8 Elite Gen 5", 87, 81, 8, "Samsung Galaxy S26"),
    Soc("SM8950", "Snapdragon 8 Elite Gen 6", 113, 85, None, "Snapdragon 8 Elite Gen 6 QRD"),
    Soc("SM8975", "Snapdragon 8 Elite Extreme Gen 6", 103, 85, None,
        "Snapdragon 8 Elite Extreme Gen 6 QRD"),
    Soc("SC8340XP", "Snapdragon X Plus", 60, 73, 8, "Snapdragon X Plus 8-Core CRD", "windows"),
    Soc("SC8380XP", "Snapdragon X Elite", 60, 73, 8, "Snapdragon X Elite CRD", "windows"),
    Soc("SC8480XP", "Snapdragon X2 Elite", 88, 81, 8, "Snapdragon X2 Elite CRD", "windows"),
    # No public list has its soc_model. GenieX's users are told to treat it as an X2 Elite.
    Soc("X2Plus", "Snapdragon X2 Plus", 88, 81, 8, "Snapdragon X2 Elite CRD", "windows"),
    Soc("QCS6490", "Dragonwing QCS6490", 93, 68, 2, "Dragonwing RB3 Gen 2 Vision Kit", "linux"),
    Soc("QCS8275", "Dragonwing IQ-8275", 82, 75, None, "Arduino VENTUNO Q", "linux"),
    Soc("QCS8550", "Dragonwing QCS8550", 43, 73, 8, None, "linux"),
    Soc("QCS9075", "Dragonwing IQ-9075", 77, 73, 8, "Dragonwing IQ-9075 EVK", "linux"),
    Soc("SA8295P", "Snapdragon SA8295P", 39, 68, 8, "SA8295P ADP"),
    Soc("SA8775P", "Snapdragon SA8775P", 52, 73, 8, "SA8775P ADP"),
    # These have only a part number.
    *(Soc(part, part, soc_model, htp_arch, vtcm_mb, None, platform)
      for part, soc_model, htp_arch, vtcm_mb, platform in (
        ("QCM6490", 93, 68, 2, "android"), ("QCM6690", 78, 73, None, "android"),
        ("QCS5121", 60, 73, None, "linux"), ("QCS7181", 60, 73, None, "linux"),
        ("QCS7790", 86, 73, None, "linux"), ("QCS8450", 36, 69, 8, "android"),
        ("QCS8750", 69, 79, 8, "android"), ("QCS9100", 77, 73, 8, "linux"),
        ("SA7255P", 67, 75, None, "android"), ("SA8255P", 52, 73, 8, "android"),
        ("SA8540P", 62, 68, 8, "android"), ("SA8650P", 52, 73, 8, "android"),
        ("SA8797P", 72, 81, 16, "android"), ("SAR2230P", 95, 81, 4, "android"),
        ("SSG2115P", 46, 73, 2, "android"), ("SSG2125P", 58, 73, 2, "android"),
        ("SW6100", 96, 81, 4, "android"), ("SXR1230P", 45, 73, 2, "android"),
        ("SXR2230P", 53, 69, 8, "android"), ("SXR2330P", 75, 79, 8, "android"),
    )),
)
# fmt: on


def simulated_as(soc: Soc) -> Soc:
    """Give the chip itself if the compiler can simulate it, and otherwise one that stands in."""
    if soc.soc_model in SIMULATED_SOC_MODELS:
        return soc
    stand_in = next(known for known in SOCS if known.id == _STAND_IN)
    return replace(stand_in, vtcm_mb=min(soc.vtcm_mb or 8, 8))


def wrong_arch(soc: Soc, built: int) -> str:
    return (
        f"target.soc.htp_arch: {soc.id} is described as v{soc.htp_arch}, but the compiler builds "
        f"v{built} for soc_model {soc.soc_model}. Use htp_arch: v{built}, or correct soc_model."
    )


def _plain(name: str) -> str:
    return re.sub(r"qualcomm|snapdragon|dragonwing|[^a-z0-9+]|(?<=\d{4})p$", "", name.lower())


def find_soc(name: str) -> Soc | None:
    """Look a chip up by id or name, whatever its case, spacing, brand words and final P."""
    return next((soc for soc in SOCS if _plain(name) in (_plain(soc.id), _plain(soc.name))), None)
