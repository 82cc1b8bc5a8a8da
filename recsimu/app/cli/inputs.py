"""Loading the input files of a command, and printing how they were parsed."""

from pathlib import Path
from typing import TYPE_CHECKING

from recsimu.app.config import RunConfig
from recsimu.data.item_features import ItemFeatures
from recsimu.data.log import Log
from recsimu.data.schema import ReadOptions
from recsimu.errors import InputError
from recsimu.ingest.item_features import read_items, read_users
from recsimu.ingest.reader import read_log
from recsimu.storage.remote import is_remote
from recsimu.terminal import print_status

if TYPE_CHECKING:
    from recsimu.models.bundle import ModelBundle


def load_log(
    uris: list[str], options: ReadOptions, model_bundle: ModelBundle | None = None, *, verbose: bool = True
) -> Log:
    """Read the log at `uris`. With a `model_bundle`, use the schema and the feedback labels of its training log."""
    reference_schema = model_bundle.reading if model_bundle else None
    if reference_schema:
        # The encoding is not inherited: cp1252 decodes almost any bytes, so it would silently corrupt UTF-8 ids.
        reference_options = reference_schema.options.model_copy(update={"encoding": None})
        reference_schema = reference_schema.model_copy(update={"options": reference_options})
    classes = model_bundle.vocabulary.classes if model_bundle else None
    log = read_log(uris, options, reference_schema=reference_schema, classes=classes)
    if model_bundle and options.context:
        context = model_bundle.vocabulary.context
        if unused_names := log.context.keys() - set(context.names if context else ()):
            raise InputError(f"--context names {min(unused_names)!r}, but the fit did not have that context column.")
    if model_bundle and (unused_names := log.outcomes.keys() - set(model_bundle.vocabulary.outcome_names)):
        raise InputError(f"--outcomes names {min(unused_names)!r}, but the fit did not have that outcome.")
    if verbose:
        print_status(describe_log(log))
    return log


def describe_log(log: Log) -> str:
    size_line = f"Read {log.events:,} events of {log.users:,} users on {len(log.item_ids):,} items."
    schema_lines = log.reading.describe() if log.reading else []
    return "\n".join([size_line, *schema_lines])


def load_item_features(config: RunConfig, log: Log) -> ItemFeatures | None:
    if config.items is None:
        return None
    item_column = log.reading.roles.item if log.reading else None
    options = config.log
    items = read_items(
        config.items,
        item=item_column,
        encoding=options.encoding,
        dates=options.dates,
        delimiter=options.delimiter,
        columns=options.item_columns,
    )
    print_status("\n".join(items.describe(log)))
    return items


def attach_user_features(config: RunConfig, log: Log, model_bundle: ModelBundle | None = None) -> Log:
    """Return `log` with any table of `--user-features`. With a `model_bundle`, use the tokens of its fit."""
    if config.user_features is None:
        return log
    embedding = model_bundle.vocabulary.user_embedding if model_bundle else None
    if model_bundle and embedding is None:
        raise InputError(f"--user-features is {config.user_features}, but the fit had no user features. Omit it.")
    options = config.log
    users = read_users(
        config.user_features,
        user=log.reading.roles.user if log.reading else None,
        encoding=options.encoding,
        names=embedding.names if embedding else None,
        dates=options.dates,
        delimiter=options.delimiter,
    )
    if embedding and not len(users.tokens):
        raise InputError(
            f"The table of --user-features has none of the features of the fit, such as {embedding.names[0]}."
        )
    print_status("\n".join(users.describe(log)))
    return log.with_user_features(users)


def require_local_path(uri: str) -> Path:
    if is_remote(uri):
        raise InputError(f"This command needs a local path, but got {uri}.")
    return Path(uri).expanduser()
