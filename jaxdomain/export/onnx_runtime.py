"""Runs an export's graphs in ONNX Runtime, on the CPU. `packages.runtime_problem` must be asked before this import."""

from collections.abc import Mapping

import onnxruntime

from jaxdomain.export.graphs import Arrays

_SMALL_GRAPH = 2**25  # bytes. On one row of a smaller graph, waking more threads takes longer than they save.


class OnnxRuntime:
    """Runs graphs by their names. Threads may share it."""

    def __init__(self, graphs: Mapping[str, bytes]) -> None:
        self._for_batches = {name: _session(graph, num_threads=0) for name, graph in graphs.items()}
        small = {name: _session(graph, num_threads=1) for name, graph in graphs.items() if len(graph) < _SMALL_GRAPH}
        self._for_one_row = self._for_batches | small

    def run(self, graph: str, inputs: Arrays) -> Arrays:
        is_one_row = len(next(iter(inputs.values()))) == 1
        session = (self._for_one_row if is_one_row else self._for_batches)[graph]
        outputs = session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()})
        return {each.name: values for each, values in zip(session.get_outputs(), outputs, strict=True)}


def _session(graph: bytes, num_threads: int) -> onnxruntime.InferenceSession:
    """With 0 threads it takes one for each core."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = num_threads
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # measured to be a little faster
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # idle threads would hold the cores
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
