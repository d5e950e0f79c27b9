"""Reads a BERT's weights back from its int8 ONNX export, whose own graph is a third slower."""

from pathlib import Path

import numpy as np


def weights_in(file: Path) -> dict[str, np.ndarray]:
    """The weights in float, by the names and in the shapes that the model's safetensors have."""
    import onnx

    graph = onnx.load(file).graph
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    weights = dict(stored)
    for name in stored:
        if (whole := name.removesuffix("_quantized")) != name:
            steps = stored[name].astype(np.float32) - stored[f"{whole}_zero_point"]
            weights[whole] = steps * stored[f"{whole}_scale"]
    # A matrix has lost its name, but the bias that is added to its product has not.
    makers = {output: node for node in graph.node for output in node.output}
    for node in graph.node:
        if node.op_type == "Add" and (bias := node.input[0]).endswith(".bias"):
            maker = makers[node.input[1]]
            while maker.op_type in ("Mul", "Cast"):
                maker = makers[maker.input[0]]
            matrix = weights[maker.input[1].removesuffix("_quantized")]
            weights[bias.removesuffix("bias") + "weight"] = matrix.T
    return weights
