"""The last touches to the graphs."""

from __future__ import annotations

from opscript.ir import Block, Builder, Graph, Node
from opscript.ir.editing import count_uses
from opscript.jit.passes.contract.tidying import remove_unused
from opscript.types import TENSOR, TensorType, Type


def transpose_products(graph: Graph) -> None:
    """`(a @ b).T` as `b.T @ a.T`, so that the gradient of a linear layer's weight is made in the weight's layout."""
    uses = count_uses(graph)
    for block in graph.walk():
        nodes, block.body, own = block.body, [], set(block.body)
        for node in nodes:
            product = node.inputs[0].node if node.kind == "aten::permute" else None
            if product in own and product and _is_matrix_product(product) and uses[product.output] == 1:
                order = node.inputs[1].node
                if order and [each.constant for each in order.inputs] == [1, 0]:
                    at, before = block.body.index(product), Builder(Block(), product.span)
                    flipped = [before.add(node.kind, [each, [1, 0]], TENSOR)[0] for each in product.inputs[::-1]]
                    node.kind, node.inputs = product.kind, flipped
                    block.body[at : at + 1] = [*before.block.body, node]
                    continue
            block.body.append(node)


def _is_matrix_product(node: Node) -> bool:
    shapes = (getattr(value.type, "shape", None) for value in node.inputs)
    return node.kind == "aten::matmul" and all(shape is not None and len(shape) == 2 for shape in shapes)


def tidy(graph: Graph) -> None:
    """Leave it typed as a scripted graph is, so that each backend specialises it afresh."""
    remove_unused(graph)
    for block in graph.walk():
        for value in (*block.parameters, *(value for node in block.body for value in node.outputs)):
            value.type = _erased(value.type)


def _erased(type_: Type) -> Type:
    return TENSOR if isinstance(type_, TensorType) else type_.map(_erased)
