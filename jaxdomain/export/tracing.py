"""Traces the PyTorch module into ONNX graphs. `packages.tracing_problem` must be asked before this import."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import torch
from onnxscript import ir, rewriter
from torch import Tensor, nn

from jaxdomain.errors import InputError
from jaxdomain.export.graphs import AXES, EMBED, HEAD, QUERY, Arrays, head_inputs, row_inputs
from jaxdomain.export.modules import JointFusionModel
from jaxdomain.export.names import Tensors
from jaxdomain.export.sample import Sample
from jaxdomain.saved import SavedModel

OPSET = 20
MAX_BYTES = 2 * 10**9  # ONNX's format holds no more than 2 GiB in one file

# ONNX Runtime makes one step of an RMS norm's seven, but only if it divides by the root.
_DIVISION = rewriter.RewriteRule(lambda op, x, y: op.Mul(x, op.Reciprocal(y)), lambda op, x, y: op.Div(x, y))


def trace(saved: SavedModel, tensors: Tensors) -> dict[str, bytes]:
    """Each of the model's graphs as the content of a file, which holds all the weights that it needs."""
    if (size := sum(tensor.nbytes for tensor in tensors.values())) > MAX_BYTES:
        raise InputError(
            f"The model has {size / 1e9:.1f} GB of weights, and an ONNX file holds {MAX_BYTES / 1e9:.0f}. "
            "Export it without ONNX, and serve it in PyTorch."
        )
    module, sample = JointFusionModel.of(saved, tensors), Sample.of(saved)
    module.model.set_attn_implementation("eager")  # the fused kernel is traced with guards that these rows do not need
    module.model.register_forward_pre_hook(_with_mask, with_kwargs=True)

    # The graphs that read rows share most of their work, so they are traced as one and then cut out of it.
    readers = [EMBED, *module.objectives]
    if saved.catalogue is not None:
        readers.append(QUERY)
    rows = _of_open_sizes(row_inputs(sample.rows, [0]))
    outputs = {graph: list(module.run(graph, rows)) for graph in readers}
    whole = onnx.utils.Extractor(_trace(module, readers, rows))
    graphs = {graph: whole.extract_model(list(rows), outputs[graph]) for graph in readers}

    if sample.features is not None:
        embeddings = np.zeros((2, saved.config.transformer.embedding_size), np.float32)
        graphs[HEAD] = _trace(module, [HEAD], head_inputs(embeddings, sample.features.take([0, 0])))
    return {name: graph.SerializeToString() for name, graph in graphs.items()}


class _Graphs(nn.Module):
    """Some of a module's graphs, as the `forward` that the exporter wants."""

    def __init__(self, module: JointFusionModel, graphs: list[str]) -> None:
        super().__init__()
        self.module = module
        self.graphs = graphs

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.module.compute(self.graphs, inputs)


def _trace(module: JointFusionModel, graphs: list[str], inputs: Arrays) -> onnx.ModelProto:
    traced = _Graphs(module, graphs).eval()
    example = {name: torch.tensor(values) for name, values in inputs.items()}
    with torch.no_grad(), _quietly():
        program = torch.onnx.export(
            traced,
            kwargs={"inputs": example},
            dynamic_shapes={"inputs": {name: dict(enumerate(AXES[name])) for name in inputs}},
            input_names=list(inputs),
            output_names=list(traced(example)),
            opset_version=OPSET,
            verbose=False,
        )
    rewriter.rewrite(program.model, [_DIVISION])
    ir.passes.common.ClearMetadataAndDocStringPass()(program.model)  # which names the files of this machine
    return program.model_proto


def _with_mask(stock: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Gives the layers the mask of packed rows, which transformers would take five times as many steps to make."""
    positions = kwargs["position_ids"][:, None, :, None]
    places = torch.arange(positions.shape[2])
    is_seen = (places <= places[:, None]) & (places >= places[:, None] - positions)
    return args, kwargs | {"attention_mask": torch.where(is_seen, 0.0, -torch.inf)}


def _of_open_sizes(inputs: Arrays) -> Arrays:
    """Two rows with two anchors each. Tracing would take a size of one for a constant."""
    doubled = {name: values.repeat(2, axis=0) for name, values in inputs.items()}
    return {name: x[:, [0, 0]] if AXES[name][1] == "anchors" else x for name, x in doubled.items()}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own affairs, such as a torchvision that is not installed."""
    with contextlib.ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
