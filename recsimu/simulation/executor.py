"""Inference through torch or, for the built-in model on the CPU, through ONNX Runtime.

A step is a few hundred small tensor operations, and torch's dispatch overhead exceeds their arithmetic. ONNX Runtime
runs a trace of the same torch code with a fraction of that overhead. Tracing takes about half a second per graph.
"""

import io
import os
import threading
import warnings
import zlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from itertools import chain
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from recsimu.errors import InputError
from recsimu.models.bundle import ModelBundle
from recsimu.models.discriminator import GatedDiscriminator

Backend = Literal["auto", "torch"]
TensorFunction = Callable[..., dict[str, Tensor]]

OPSET_VERSION = 18
MAX_CONSTANT_BYTES = 2**18
"""A larger tensor of the model is a graph input, so that the graph holds no copy of it."""
MIN_VIEW_BYTES = 2**14
"""Copying a smaller slice is faster than passing it as a separate input."""
MAX_CACHED_GRAPHS = 16

_graph_caches: WeakKeyDictionary[ModelBundle, OrderedDict[Hashable, _Graph]] = WeakKeyDictionary()
"""Shared by all environments of a bundle, and stored outside them because ONNX Runtime sessions cannot be pickled."""
_lock = threading.RLock()
"""Guards `_graph_caches` and torch's exporter, which has global state."""


class Executor:
    """Runs deterministic functions of a model bundle's tensors.

    The backends round differently and a seed must reproduce exactly, so the choice is made once, at construction.
    """

    def __init__(self, fitted: ModelBundle, backend: Backend) -> None:
        if backend not in ("auto", "torch"):
            raise InputError(f"backend must be 'auto' or 'torch', not {backend!r}.")
        self.fitted = fitted
        self.uses_onnx = backend == "auto" and _supports_tracing(fitted)
        self._fingerprint: Hashable = None

    def refresh_weights(self) -> None:
        """Make later calls use the model's current weights. Graphs are retraced only if those have changed."""
        if self.uses_onnx:
            self._fingerprint = _compute_fingerprint(self.fitted)

    def run_function(self, key: Hashable, function: TensorFunction, **inputs: np.ndarray | Tensor) -> dict[str, Tensor]:
        """Return `function(**inputs)`, with arrays converted to tensors on the model's device.

        Calls with equal `key` must have equivalent functions, and inputs of the same shapes and dtypes.
        """
        if not self.uses_onnx:
            device = self.fitted.rewards.device
            with torch.inference_mode():
                return function(**{name: torch.as_tensor(value, device=device) for name, value in inputs.items()})
        arrays = {name: value.numpy() if isinstance(value, Tensor) else value for name, value in inputs.items()}
        return self._get_graph(key, function, arrays).run_session(arrays)

    def _get_graph(self, key: Hashable, function: TensorFunction, arrays: dict[str, np.ndarray]) -> _Graph:
        with _lock:
            graphs = _graph_caches.setdefault(self.fitted, OrderedDict())
            if (self._fingerprint, key) not in graphs:
                # A graph is stored under the fingerprint of the weights that it is traced with.
                self.refresh_weights()
            cache_key = self._fingerprint, key
            if cache_key not in graphs:
                tables = [tensor for tensor in _list_tensors(self.fitted) if tensor.nbytes > MAX_CONSTANT_BYTES]
                graphs[cache_key] = _Graph(function, arrays, tables)
                if len(graphs) > MAX_CACHED_GRAPHS:
                    graphs.popitem(last=False)
            graphs.move_to_end(cache_key)
            return graphs[cache_key]


class _Graph:
    """An ONNX Runtime session for inputs of the example's shapes, on one thread."""

    def __init__(self, function: TensorFunction, example: dict[str, np.ndarray], tables: list[Tensor]) -> None:
        """`tables` are tensors that `function` reads from the model. The tracer recognizes them by identity."""
        named_tables = {f"table_{index}": table for index, table in enumerate(tables)}

        def call_function(*tensors: Tensor) -> tuple[Tensor, ...]:
            outputs = function(**dict(zip(example, tensors, strict=False)))
            self._output_names = list(outputs)
            return tuple(outputs.values())

        with torch.inference_mode(False):
            inputs = {name: torch.tensor(array) for name, array in example.items()}
        serialized = io.BytesIO()
        trace_to_onnx(call_function, inputs | named_tables, serialized)
        model = onnx.load_from_string(serialized.getvalue())
        self._row_slices = _replace_row_slices_with_inputs(model.graph, example)
        self._session = _create_session(model.SerializeToString())
        # The tracer drops the inputs that the function does not read.
        used_names = {graph_input.name for graph_input in self._session.get_inputs()}
        self._input_names = [name for name in example if name in used_names]
        self._tables = {name: table.detach().numpy() for name, table in named_tables.items() if name in used_names}

    def run_session(self, arrays: dict[str, np.ndarray]) -> dict[str, Tensor]:
        inputs = {name: arrays[name] for name in self._input_names} | self._tables
        for name, (source_name, rows) in self._row_slices.items():
            inputs[name] = inputs[source_name][rows]
        outputs = self._session.run(None, inputs)
        return dict(zip(self._output_names, map(torch.from_numpy, outputs), strict=True))


class _FunctionModule(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


@torch.inference_mode(False)
@torch.no_grad()
def trace_to_onnx(function: Callable[..., Any], example: Mapping[str, Tensor], file: Any, **options: Any) -> None:
    """Write a trace of `function` to `file`. `example` names its arguments; `options` go to `torch.onnx.export`."""
    inputs = tuple(example.values())
    # Values that are cached on first use must enter the graph as constants, not as the operations that compute them.
    function(*inputs)
    # The tracer warns about every size that it records as a constant.
    with _lock, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _FunctionModule(function),
            inputs,
            file,
            input_names=list(example),
            opset_version=OPSET_VERSION,
            dynamo=False,
            **options,
        )


def _replace_row_slices_with_inputs(
    graph: onnx.GraphProto, example: dict[str, np.ndarray]
) -> dict[str, tuple[str, slice]]:
    """Turn each large slice of an input's rows into an input, and return its source and rows by name.

    ONNX Runtime's Slice copies, whereas a NumPy view is free. In a large batch this saves a tenth of a step.
    """
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    row_slices = {}
    for node in [node for node in graph.node if node.op_type == "Slice" and node.input[0] in example]:
        source_name, *parameter_names = node.input
        if len(parameter_names) != 4 or not all(name in constants for name in parameter_names):
            continue
        starts, stops, axes, steps = (onnx.numpy_helper.to_array(constants[name]).tolist() for name in parameter_names)
        if axes != [0] or steps != [1]:
            continue
        rows = slice(starts[0], stops[0])
        view = example[source_name][rows]
        if view.nbytes >= MIN_VIEW_BYTES:
            element_type = onnx.helper.np_dtype_to_tensor_dtype(view.dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(node.output[0], element_type, view.shape))
            row_slices[node.output[0]] = source_name, rows
            graph.node.remove(node)
    return row_slices


def _create_session(serialized_graph: bytes) -> Any:
    # ONNX Runtime sends telemetry to Microsoft unless this is set when it is imported.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    # The host program may have imported it earlier.
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 3  # Errors only.
    return onnxruntime.InferenceSession(serialized_graph, options, ["CPUExecutionProvider"])


def _supports_tracing(fitted: ModelBundle) -> bool:
    """A trace records one path through the code, so only code known not to branch on tensor values is traced.

    Subclasses, registered models and extra feature blocks run on torch.
    """
    is_default_model = type(fitted.model.discriminator) is GatedDiscriminator
    return is_default_model and not fitted.settings.features and fitted.rewards.is_cpu


def _list_tensors(fitted: ModelBundle) -> list[Tensor]:
    """Return the parameters, buffers and tensor attributes of the networks and the observer, each once."""
    roots: list[nn.Module] = [fitted.model, fitted.observer]
    tensors: list[Tensor] = []
    for root in roots:
        tensors += chain(root.parameters(), root.buffers())
        tensors += [value for module in root.modules() for value in vars(module).values() if type(value) is Tensor]
    return list({id(tensor): tensor for tensor in tensors}.values())


def _compute_fingerprint(fitted: ModelBundle) -> Hashable:
    """Identify the values of the tensors that a graph copies, and the addresses of those that it reads in place."""
    return tuple(
        tensor.data_ptr() if tensor.nbytes > MAX_CONSTANT_BYTES else zlib.crc32(tensor.numpy(force=True).tobytes())
        for tensor in _list_tensors(fitted)
    )
