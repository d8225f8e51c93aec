"""The torchao Quantizer for a tower's blocks."""

from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import (
    SharedQuantizationSpec,
    annotate_input_qspec_map,
    annotate_output_qspec,
)

from qexport.ir.block import MASK_MARGIN
from qexport.ir.flatten import op_name
from qexport.quantize.pt2e.quantizer import HtpQuantizer


class TowerQuantizer(HtpQuantizer):
    # A few patches of an unseen picture go far past what a dozen pictures showed.
    headroom = 2.0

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
        transpose, bits = scores.all_input_nodes[1], self.recipe.kv_cache.width
        for reader in (transpose, weighted):
            narrow = self._observed(bits, symmetric=True, headroom=1 if bits == 8 else None)
            annotate_input_qspec_map(reader, reader.all_input_nodes[-1], narrow)
        if op_name(softmax) == "masked_softmax":
            annotate_output_qspec(scores, self._observed(below=MASK_MARGIN))
