"""The torchao Quantizer for a vision encoder's blocks."""

from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import (
    SharedQuantizationSpec,
    annotate_input_qspec_map,
    annotate_output_qspec,
)

from qexport.config.recipe import Activations
from qexport.ir.block import MASK_MARGIN
from qexport.ir.flatten import op_name
from qexport.quantize.pt2e.quantizer import VISION_HEADROOM, HtpQuantizer, _computed_by


class VisionHtpQuantizer(HtpQuantizer):
    @property
    def headroom(self) -> float:
        return super().headroom * VISION_HEADROOM / Activations().headroom

    def annotate(self, model: GraphModule) -> GraphModule:
        super().annotate(model)
        for node in model.graph.nodes:
            if op_name(node) in ("softmax", "masked_softmax"):
                self._annotate_head(node)
            elif op_name(node) == "cat":
                first, *others = node.all_input_nodes
                for head in others:
                    annotate_output_qspec(head, SharedQuantizationSpec(first))
        return model

    def _annotate_head(self, softmax: Node) -> None:
        """Give a head's keys and values symmetric encodings of their own, as a cache has."""
        scores, (weighted,) = softmax.all_input_nodes[0], softmax.users
        transpose, width = scores.all_input_nodes[1], self.recipe.kv_cache.width
        # Under RoPE, no rotation that would flatten the keys can be folded into the weights.
        has_rope = any(
            node.target == "heads.cos" for node in softmax.graph.find_nodes(op="get_attr")
        )
        for reader, bits in ((transpose, 16 if has_rope else width), (weighted, width)):
            narrow = self.observed(bits, symmetric=True, headroom=1 if bits == 8 else None)
            operand = reader.all_input_nodes[-1]
            if bits == 16 and op_name(source := _computed_by(operand)) == "linear":
                # Requantizing from 16 bits to 16 can lose the symmetry that the compiler needs.
                annotate_output_qspec(source, narrow)
            else:
                annotate_input_qspec_map(reader, operand, narrow)
        if op_name(softmax) == "masked_softmax":
            annotate_output_qspec(scores, self.observed(below=MASK_MARGIN))
