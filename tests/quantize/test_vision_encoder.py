"""What the vision encoder shares with the decoder: GPTQ, and resuming by block."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from qexport.errors import QexportError
from qexport.quantize.vision import VisionQuantizer

SETTINGS = "target.context_length=160", "evaluation.tokens=0", "calibration.tokens=512"


def calibration_features(project, *settings):
    """Quantize the encoder, and give the features that its layers make of the calibration."""
    earlier = set(project.cache.glob("entries/encoder-*"))
    project.run(*SETTINGS, *settings, until="convert")
    (group,) = set(project.cache.glob("entries/encoder-*")) - earlier
    return torch.cat(list(load_file(group / "result" / "features.safetensors").values()))


def test_gptq_brings_four_bit_layers_closer_than_nearest_rounding(project, vision_checkpoint):
    model = f"model.id={vision_checkpoint()}"
    rule = "quantizer.rules=[{match: '*vision*', weights: {bits: 4}}]"
    wanted = calibration_features(project, model)
    nearest = calibration_features(project, model, rule, "quantizer.rounding=nearest")
    gptq = calibration_features(project, model, rule)
    assert (gptq - wanted).norm() < 0.6 * (nearest - wanted).norm()


def test_a_stopped_encoder_resumes_and_gives_the_same_blocks(
    project, vision_checkpoint, monkeypatch
):
    """Qwen3-VL's second projector reads block 1, whose outputs must outlive the stop."""
    settings = *SETTINGS, f"model.id={vision_checkpoint('qwen3_vl')}", "model.image_size=32"
    real, quantized, stop_at = VisionQuantizer.quantize, [], []

    def quantize(quantizer, block, *rest):
        if block.index in stop_at:
            raise MemoryError
        quantized.append(block.index)
        return real(quantizer, block, *rest)

    def checksums():
        files = project.cache.glob("entries/encoder-*/*/checksums.json")
        return {file.parent.name: file.read_text() for file in files}

    monkeypatch.setattr(VisionQuantizer, "quantize", quantize)
    project.run(*settings, until="convert")
    wanted = checksums()
    assert quantized == [0, 1, 2, 3, 4]

    shutil.rmtree(next(project.cache.glob("entries/encoder-*")))
    quantized[:], stop_at[:] = [], [2]
    with pytest.raises(QexportError):
        project.run(*settings, until="convert")
    stop_at.clear()
    project.run(*settings, until="convert")
    assert quantized == [0, 1, 2]
    assert checksums() == wanted
