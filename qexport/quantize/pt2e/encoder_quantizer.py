"""The torchao Quantizer for a vision or text encoder's blocks, and for an embedder's pooler."""

from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import (
    SharedQuantizationSpec,
    annotate_input_qspec_map,
    annotate_output_qspec,
)

from qexport.config.recipe import Activations
from qexport.ir.block import MASK_MARGIN
from qexport.ir.flatten import op_name
from qexport.quantize.pt2e.quantizer import VISION_HEADROOM, HtpQuantizer, computed_by


class EncoderHtpQuantizer(HtpQuantizer):
    @property
    def headroom(self) -> float:
        return super().headroom * VISION_HEADROOM / Activations().headroom

    def annotate(self, model: GraphModule) -> GraphModule:
        super().annotate(model)
        for node in model.graph.nodes:
            if op_name(node) in ("softmax", "masked_softmax"):
                self._annotate_head(node)
            elif node.name == "shares":  # what they multiply must be symmetric
                (pooling,) = node.users
                annotate_output_qspec(pooling.all_input_nodes[1], self.observed(symmetric=True))
            elif op_name(node) == "cat":
                first, *others = node.all_input_nodes
                for head in others:
                    annotate_output_qspec(head, SharedQuantizationSpec(first))
        return model

    def _annotate_head(self, softmax: Node) -> None:
        """Give a head's keys and values separate symmetric encodings, as in a KV cache."""
        scores, (weighted,) = softmax.all_input_nodes[0], softmax.users
        transpose, width = scores.all_input_nodes[1], self.recipe.kv_cache.width
        # Under RoPE, no rotation that would flatten the keys can be folded into the weights.
        has_rope = any(
            node.target == "heads.cos" for node in softmax.graph.find_nodes(op="get_attr")
        )
        for consumer, bits in ((transpose, 16 if has_rope else width), (weighted, width)):
            narrow = self.observed(bits, symmetric=True, headroom=1 if bits == 8 else None)
            operand = consumer.all_input_nodes[-1]
            if bits == 16 and op_name(source := computed_by(operand)) == "linear":
                # The compiler refuses values that are requantized from 16 bits to symmetric 16.
                # It accepts that for keys, so those after RoPE take the other branch.
                annotate_output_qspec(source, narrow)
            else:
                annotate_input_qspec_map(consumer, operand, narrow)
        if op_name(softmax) == "masked_softmax":
            annotate_output_qspec(scores, self.observed(below=MASK_MARGIN))
