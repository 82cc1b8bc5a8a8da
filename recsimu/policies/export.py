"""A policy as an ONNX graph and an id table, for serving without torch. The graph is a trace of the policy's code."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn.functional import pad

from recsimu.data.context import UNKNOWN_TOKEN
from recsimu.data.user_embedding import parse_token
from recsimu.data.vocabulary import Vocabulary
from recsimu.errors import InputError
from recsimu.features.repeat_rule import create_event_batch
from recsimu.features.state_batch import StateBatch
from recsimu.models.bundle import ModelBundle
from recsimu.policies.base import BuiltInPolicy
from recsimu.simulation.eligibility import build_rule_mask, needs_events
from recsimu.simulation.executor import trace_to_onnx
from recsimu.simulation.slate_builder import Exploration, Slates
from recsimu.storage import artifacts, atomic

EXPORT_FORMAT_VERSION = 1
GRAPH_FILE = "policy.onnx"
METADATA_FILE = "export.json"
EXTERNAL_DATA_FILE = "policy.onnx.data"
MAX_EMBEDDED_BYTES = 2**30
"""Larger item tables are written to EXTERNAL_DATA_FILE, because a protobuf message is limited to 2 GiB."""
OUTPUT_NAMES = ("recommended", "scores", "propensities", "is_random")
"""The graph's names for the fields of `Slates`."""


def export(policy: BuiltInPolicy, out: artifacts.PathLike, k: int = 10, exploration_rate: float | None = None) -> None:
    """Write policy.onnx, items.json (the id of each row) and export.json (k and the input values) into `out`.

    With an `exploration_rate`, which may be 0, the graph has the outputs of `recommend_with_scores`.
    """
    if not isinstance(policy, BuiltInPolicy):
        raise InputError(f"policy must be a built-in policy to be exported, not a {type(policy).__name__}.")
    if policy.overrides_recommend:
        raise InputError(f"{type(policy).__name__} overrides recommend, which the exported graph cannot include.")
    if not policy.is_deterministic:
        raise InputError(f"The policy {policy.kind!r} samples its items at random and cannot be exported.")
    if exploration_rate is not None:
        policy.check_scores_are_defined(exploration_rate)
    if k < 1:
        raise InputError(f"k must be at least 1, not {k}.")
    output_directory = Path(out)
    file_names = {GRAPH_FILE, EXTERNAL_DATA_FILE, METADATA_FILE, artifacts.ITEM_IDS_FILE}
    atomic.check_replaceable(output_directory, file_names, METADATA_FILE)

    vocabulary = policy.fitted.vocabulary
    k = min(k, len(vocabulary.ids))
    metadata = {"format": EXPORT_FORMAT_VERSION, "kind": policy.kind, "k": k, "feedback": vocabulary.classes.names}
    metadata |= _describe_side_inputs(vocabulary)
    if exploration_rate is not None:
        metadata["exploration_rate"] = float(exploration_rate)
    if policy.rules:
        metadata["rules"] = policy.rules.describe()
    if policy.fitted.is_in_stock is not None:
        metadata["departed"] = (np.flatnonzero(~policy.fitted.is_in_stock[1:]) + 1).tolist()
    # The copy is frozen and on the CPU, whatever the original is.
    cpu_policy = policy.with_bundle(ModelBundle.from_artifact(*policy.fitted.to_artifact()))
    with atomic.atomic_directory(output_directory) as directory:
        _write_graph(cpu_policy, k, exploration_rate, directory)
        (directory / artifacts.ITEM_IDS_FILE).write_text(json.dumps([None, *vocabulary.ids.to_pylist()]))
        (directory / METADATA_FILE).write_text(json.dumps(metadata, indent=1))


def _describe_side_inputs(vocabulary: Vocabulary) -> dict[str, Any]:
    """Return the entries of export.json that map the values of context columns and user features to tokens."""
    entries: dict[str, Any] = {}
    if vocabulary.context is not None:
        entries["context"] = {}
        for column, first_token in zip(
            vocabulary.context.columns, vocabulary.context.token_offsets.tolist(), strict=False
        ):
            *values, _ = column.values
            other_token = first_token + len(values) if column.has_other else UNKNOWN_TOKEN
            tokens = {value: first_token + index for index, value in enumerate(values)}
            entries["context"][column.name] = _describe_column(tokens) | {"other": other_token}
    if vocabulary.user_embedding is not None:
        tokens_by_column: dict[str, dict[Any, int]] = {}
        for token, (name, value) in enumerate(
            map(parse_token, vocabulary.user_embedding.names), start=UNKNOWN_TOKEN + 1
        ):
            tokens_by_column.setdefault(name, {})[value] = token
        entries["user_features"] = {name: _describe_column(tokens) for name, tokens in tokens_by_column.items()}
    return entries


def _describe_column(tokens: dict[Any, int]) -> dict[str, Any]:
    """`tokens` maps categories, or the lower edges of bins. The first bin has no lower limit."""
    if all(isinstance(value, str) for value in tokens):
        return {"categories": tokens}
    edges = sorted(tokens)
    return {"edges": edges[1:], "bins": [tokens[edge] for edge in edges]}


def _get_side_defaults(vocabulary: Vocabulary) -> dict[str, np.ndarray]:
    """Return the graph's optional inputs, each with the value that means unknown."""
    defaults = {}
    if vocabulary.context is not None:
        column_count = len(vocabulary.context.columns)
        defaults["context"] = np.full(column_count, UNKNOWN_TOKEN)
        defaults["history_context"] = np.full((1, column_count), UNKNOWN_TOKEN)
    if vocabulary.user_embedding is not None:
        defaults["user_features"] = np.full(1, UNKNOWN_TOKEN)
    return defaults


def _observe_request(fitted: ModelBundle, inputs: dict[str, Tensor]) -> StateBatch:
    items = inputs["items"]
    side = fitted.observer.create_unknown_inputs(user_count=1)
    history_context = None
    if fitted.vocabulary.context is not None:
        side = side._replace(next_context=inputs["context"][None])
        # The rows belong to the most recent events. Earlier events get an unknown context.
        unknown_rows = torch.zeros_like(items)[:, None] * inputs["context"]
        rows = torch.cat([unknown_rows, inputs["history_context"]]).flip(0)
        history_context = rows.index_select(0, torch.ones_like(items).cumsum(0).flip(0) - 1)
    if fitted.vocabulary.user_embedding is not None:
        weights = torch.tensor(np.pad(fitted.vocabulary.user_embedding.weights, ((UNKNOWN_TOKEN + 1, 0), (0, 0))))
        side = side._replace(user_features=weights.index_select(0, pad(inputs["user_features"], (1, 0))).sum(0)[None])
    return fitted.observer.observe_single(items, inputs["feedback"], history_context, side)


def _serve_request(policy: BuiltInPolicy, k: int, exploration_rate: float | None, inputs: dict[str, Tensor]) -> Slates:
    """Map the graph's `inputs`, which docs/serving.md lists, to its (k,) outputs.

    The policy reads the item tables from its own attributes, and the tracer recognizes them by identity.
    """
    fitted = policy.fitted
    items, feedback, allowed = inputs["items"], inputs["feedback"], inputs["allowed"]
    if fitted.is_in_stock is not None:
        allowed = allowed & (torch.tensor(fitted.is_in_stock) | inputs["include_departed"])
    events = None
    if needs_events(fitted):
        lag = torch.ones_like(items).cumsum(0).flip(0) - 1
        events = create_event_batch(fitted.log_statistics, torch.zeros_like(items), items, feedback, lag, user_count=1)
    lists = policy.restrict_index(allowed).select_lists(
        _observe_request(fitted, inputs),
        events,
        k,
        request_mask=build_rule_mask(fitted, events, user_count=1).with_items(~allowed),
        exploration=Exploration(exploration_rate, inputs["noise"][None]) if exploration_rate else None,
    )
    # The tracer drops unused inputs, but the graph of a policy that ignores the history must have the same inputs.
    integer_sums = [tensor.sum() for tensor in inputs.values() if tensor.dtype == torch.int64]
    lists = lists._replace(items=lists.items + 0 * torch.stack(integer_sums).sum())
    return Slates(*(tensor[0] for tensor in lists))


@torch.inference_mode(False)
def _write_graph(policy: BuiltInPolicy, k: int, exploration_rate: float | None, directory: Path) -> None:
    """The item tables are traced as inputs and attached afterwards, because torch cannot trace constants near 2 GiB."""
    observer = policy.observer
    tables = {"item_table": observer.item_embeddings, "short_term_table": observer.short_term_embeddings}
    example = {
        "items": torch.tensor([1, 2, 1]),
        "feedback": torch.tensor([0, 1, 1]),
        "allowed": torch.ones(len(policy.fitted.vocabulary), dtype=torch.bool),
    }
    if exploration_rate:
        example["noise"] = torch.full((k, 2), 0.5, dtype=torch.float64)
    output_names = list(OUTPUT_NAMES[:1] if exploration_rate is None else OUTPUT_NAMES)
    defaults = _get_side_defaults(policy.fitted.vocabulary)
    if policy.fitted.is_in_stock is not None:
        defaults["include_departed"] = np.zeros(1, bool)
    example |= {name: torch.tensor(value) for name, value in defaults.items()} | tables
    axis_names = {
        "items": "events",
        "feedback": "events",
        "history_context": "recent_events",
        "user_features": "tokens",
    }

    def compute_outputs(*tensors: Tensor) -> tuple[Tensor, ...]:
        lists = _serve_request(policy, k, exploration_rate, dict(zip(example, tensors, strict=True)))
        return lists[: len(output_names)]

    trace_to_onnx(
        compute_outputs,
        example,
        directory / GRAPH_FILE,
        output_names=output_names,
        dynamic_axes={name: {0: axis_name} for name, axis_name in axis_names.items() if name in example},
    )
    model = onnx.load(directory / GRAPH_FILE)
    _attach_tables(model.graph, tables, directory)
    # An input that also has an initializer is optional.
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in defaults.items())
    onnx.save(model, directory / GRAPH_FILE)


def _attach_tables(graph: onnx.GraphProto, tables: dict[str, Tensor], directory: Path) -> None:
    """Replace the inputs of `graph` that are named in `tables` with initializers."""
    is_external = sum(table.nbytes for table in tables.values()) > MAX_EMBEDDED_BYTES
    for graph_input in [value for value in graph.input if value.name in tables]:
        graph.input.remove(graph_input)
        array = tables[graph_input.name].numpy()
        initializer = graph.initializer.add(name=graph_input.name, dims=array.shape, data_type=onnx.TensorProto.FLOAT)
        if not is_external:
            initializer.raw_data = array.tobytes()
            continue
        initializer.data_location = onnx.TensorProto.EXTERNAL
        with (directory / EXTERNAL_DATA_FILE).open("ab") as file:
            for key, value in {"location": EXTERNAL_DATA_FILE, "offset": file.tell(), "length": array.nbytes}.items():
                initializer.external_data.add(key=key, value=str(value))
            array.tofile(file)
