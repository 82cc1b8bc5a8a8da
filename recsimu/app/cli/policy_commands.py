"""The commands that serve a saved policy. None starts Ray."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from cyclopts import Parameter

import recsimu
from recsimu import terminal
from recsimu.app.cli import flags, inputs
from recsimu.app.cli.flags import TrainingFlags
from recsimu.app.cli.plugins import load_plugins
from recsimu.data.log import Log
from recsimu.data.vocabulary import PADDING_INDEX
from recsimu.errors import InputError
from recsimu.ingest.id_list import read_id_list
from recsimu.ingest.paths import expand_paths
from recsimu.policies.masking import encode_filter
from recsimu.simulation.unknown_items import warn_of_unknown_items
from recsimu.storage.tables import check_table_path, write_table

USER_BATCH_SIZE = 4096

PolicyPath = Annotated[str, Parameter(help="A policy's directory, such as run/policies/dqn.")]
RecommendationCount = Annotated[int, Parameter(name="-k", help="Items for each user.", show_default=True)]
NextContext = Annotated[
    list[str] | None, Parameter(negative="", help="The context to recommend for, as COLUMN=VALUE. Repeatable.")
]
ScoresFlag = Annotated[bool, Parameter(negative="", help="Also give each item's score, propensity and random flag.")]
ExplorationRate = Annotated[
    float | None,
    Parameter(help="The probability that a position gets a uniformly random eligible item. It implies --scores."),
]


def recommend(
    policy: PolicyPath,
    log: flags.LogPath,
    /,
    *,
    out: flags.TablePath,
    k: RecommendationCount = 10,
    exclude: Annotated[Path | None, Parameter(help="A file of item ids never to recommend, one per line.")] = None,
    allowed: Annotated[Path | None, Parameter(help="A file of the only item ids to recommend, one per line.")] = None,
    scores: ScoresFlag = False,
    exploration_rate: ExplorationRate = None,
    seed: Annotated[int | None, Parameter(help="The seed of the exploration. By default each call differs.")] = None,
    user_features: flags.UserTable = None,
    next_context: NextContext = None,
    device: flags.Device = None,
    plugins: flags.Plugins = None,
    config: flags.ConfigFile = None,
    read_options: flags.LogFlags = None,
) -> None:
    """Recommend the next items for each user of a log, and of the table of --user-features."""
    load_plugins(plugins)
    from recsimu.features.requests import add_side_inputs

    run_config = TrainingFlags(user_features=user_features, device=device, config=config).resolve_config(read_options)
    input_paths = [path for path in (*expand_paths(log), policy, exclude, allowed, run_config.user_features) if path]
    output_path = check_table_path(inputs.require_local_path(out), input_paths)
    excluded_ids = None if exclude is None else read_id_list(exclude)
    allowed_ids = None if allowed is None else read_id_list(allowed)
    loaded_policy = recsimu.load_policy(inputs.require_local_path(policy), run_config.simulator.device)
    exploration_rate = _resolve_exploration_rate(scores, exploration_rate)
    if exploration_rate is not None:
        loaded_policy.check_scores_are_defined(exploration_rate)
    vocabulary = loaded_policy.fitted.vocabulary
    exclude_filter = encode_filter(vocabulary, f"--exclude {exclude}", excluded_ids, history_count=0)
    allowed_filter = encode_filter(vocabulary, f"--allowed {allowed}", allowed_ids, history_count=0)
    if allowed_filter is not None and (allowed_filter.rows == PADDING_INDEX).all():
        raise InputError(f"The policy knows none of the items in {allowed}. Put one item id on each line.")
    event_log = inputs.load_log(log, run_config.log, loaded_policy.fitted)
    event_log = _append_new_users(inputs.attach_user_features(run_config, event_log, loaded_policy.fitted))
    histories = add_side_inputs(vocabulary, vocabulary.encode_log(event_log), context=_parse_context(next_context))
    warn_of_unknown_items(histories.item, ", ".join(log))

    rng = np.random.default_rng(seed)
    batch_tables = []
    for start in range(0, event_log.users, USER_BATCH_SIZE):
        user_indices = np.arange(start, min(start + USER_BATCH_SIZE, event_log.users))
        lists = loaded_policy.serve_rows(
            histories.select_users(user_indices),
            k,
            exclude_filter,
            allowed_filter,
            exploration_rate=exploration_rate or 0.0,
            seed=rng,
        )
        slates = lists.items.numpy()
        batch_indices, positions = np.nonzero(slates != PADDING_INDEX)
        columns = {
            "user": event_log.user_ids.take(user_indices[batch_indices]),
            "rank": positions + 1,
            # `ids` has no entry for the padding row.
            "item": vocabulary.ids.take(slates[batch_indices, positions] - 1),
        }
        if exploration_rate is not None:
            tensors = {"score": lists.scores, "propensity": lists.propensities, "is_random": lists.is_random}
            for name, tensor in tensors.items():
                columns[name] = pa.array(tensor.numpy()[batch_indices, positions], from_pandas=True)
        batch_tables.append(pa.table(columns))
    table = pa.concat_tables(batch_tables)
    write_table(table, output_path)
    terminal.print_result(f"Wrote {len(table):,} recommendations for {event_log.users:,} users to {out}.")


def _resolve_exploration_rate(scores: bool, exploration_rate: float | None) -> float | None:
    """Return None if no scores are requested."""
    return 0.0 if scores and exploration_rate is None else exploration_rate


def _append_new_users(log: Log) -> Log:
    """Append an empty history for each user who is only in the user table."""
    if log.user_features is None:
        return log
    user_ids = pc.unique(pa.concat_arrays([log.user_ids.cast(pa.string()), log.user_features.ids]))
    return replace(log, user_ids=user_ids, offsets=np.pad(log.offsets, (0, len(user_ids) - log.users), mode="edge"))


def _parse_context(assignments: list[str] | None) -> dict[str, str | None] | None:
    if not assignments:
        return None
    context = {}
    for assignment in assignments:
        name, separator, value = assignment.partition("=")
        if not separator:
            raise InputError(f"--next-context takes COLUMN=VALUE, not {assignment!r}.")
        context[name.strip()] = value.strip() or None
    return context


def export(
    policy: PolicyPath,
    /,
    *,
    out: Annotated[str, Parameter(help="The output directory.")],
    k: RecommendationCount = 10,
    scores: ScoresFlag = False,
    exploration_rate: ExplorationRate = None,
    plugins: flags.Plugins = None,
) -> None:
    """Write a policy as an ONNX model with its id table, for serving without torch."""
    load_plugins(plugins)
    from recsimu.policies.export import export as export_policy

    loaded_policy = recsimu.load_policy(inputs.require_local_path(policy))
    export_policy(loaded_policy, inputs.require_local_path(out), k, _resolve_exploration_rate(scores, exploration_rate))
    terminal.print_result(f"Exported the policy to {out}.")


def add_items(
    source: Annotated[str, Parameter(help="The directory of a policy or a simulator that was fitted with --items.")],
    items: Annotated[str, Parameter(help="A table of item features, with the same columns as in the fit.")],
    /,
    *,
    out: Annotated[str, Parameter(help="The output directory. It may be the source.")],
    encoding: Annotated[str | None, Parameter(help="The table's encoding, if it is not UTF-8.")] = None,
    plugins: flags.Plugins = None,
) -> None:
    """Add new items to a policy or a simulator, from their features and without a refit."""
    load_plugins(plugins)
    source_directory = inputs.require_local_path(source)
    load = recsimu.load_simulator if (source_directory / "simulator.json").exists() else recsimu.load_policy
    original = load(source_directory)
    extended = original.with_items(items, encoding)
    extended.save(inputs.require_local_path(out))
    added_count = len(extended.fitted.vocabulary) - len(original.fitted.vocabulary)
    terminal.print_result(f"Added {added_count:,} new items, in {out}.")
