"""The business rules of a run. They are stored in its simulator, from which every policy inherits them."""

from collections.abc import Mapping

import pyarrow as pa
import torch

from recsimu.app.config import RunConfig
from recsimu.app.pipeline.run_directory import SIMULATOR_DIRECTORY, RunDirectory
from recsimu.data.item_features import ItemFeatures
from recsimu.data.log import Log
from recsimu.data.rules import Cap, Rules
from recsimu.data.schema import LogSchema
from recsimu.data.vocabulary import Vocabulary
from recsimu.errors import InputError
from recsimu.evaluation.rollouts import Rollout, describe_violations
from recsimu.ingest.id_list import read_id_list
from recsimu.ingest.item_features import read_categories
from recsimu.models.encoded_rules import EncodedRules
from recsimu.simulation.simulator import Simulator, load_simulator
from recsimu.storage import artifacts


def load_rules(config: RunConfig, reading: LogSchema | None) -> Rules:
    """Read the files that the `[rules]` of `config` refer to. `reading` is the schema of the log."""
    if config.rules is None:
        return Rules()
    caps = [Cap.from_text(text) for text in config.rules.caps or []]
    categories = {}
    if caps:
        if config.items is None:
            raise InputError(f"--cap {caps[0]} needs the item table that has the column {caps[0].column!r}: --items.")
        categories = read_categories(
            config.items,
            *{cap.column for cap in caps},
            item=reading.roles.item if reading else None,
            encoding=config.log.encoding,
            delimiter=config.log.delimiter,
            columns=config.log.item_columns,
        )
    allowed = None if config.rules.allowed is None else read_id_list(config.rules.allowed)
    return Rules(allowed, config.rules.repeat_after, caps, categories)


def load_rules_for_log(config: RunConfig, log: Log, items: ItemFeatures | None) -> Rules:
    """Like `load_rules`. Rules that do not match the log's items raise an `InputError` now, and not after the fit."""
    rules = load_rules(config, log.reading)
    if rules:
        vocabulary = Vocabulary(log.item_ids.cast(pa.string()), log.classes)
        EncodedRules(rules, vocabulary if items is None else vocabulary.with_ids(items.ids), torch.device("cpu"))
    return rules


def check_same_rules(run_directory: RunDirectory, rules: Rules) -> None:
    """Raise an `InputError` if the run's simulator, and so its policies, have other rules or other file contents."""
    path = run_directory / SIMULATOR_DIRECTORY
    if not (rules or run_directory.config.rules) or not artifacts.is_intact(path, "simulator"):
        return
    simulator = load_simulator(path)
    if simulator.with_rules(rules) is not simulator:
        raise InputError(
            f"The run in {run_directory.storage.location} was started with other rules, or other contents of their "
            f"files: {'; '.join(simulator.fitted.rules.describe()) or 'none'}. Resume it so, or train for the new "
            "rules in another --out."
        )


def describe_rules(simulator: Simulator, rollouts: Mapping[str, Rollout], exempt_name: str | None) -> list[str]:
    """Return the notes of the verdict on the rules, and on each policy that broke them."""
    rules = simulator.fitted.rules
    notes = [f"Rules: {'; '.join(rules.describe())}."] if rules else []
    for name, rollout in rollouts.items():
        if rollout.violation_fraction:
            effect = (
                "It is exempt, so they were shown." if name == exempt_name else "They were not shown, and earned 0."
            )
            notes.append(f"{describe_violations(name, rollout.violation_fraction)} {effect}")
    return notes
