"""What a run keeps of its inputs outside the simulator, so that `evaluate` needs no log."""

from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from pydantic import BaseModel, ValidationError

from recsimu.app.pipeline.run_directory import RunDirectory
from recsimu.data.item_features import ItemFeatures
from recsimu.data.log import Log, concatenate_ranges
from recsimu.errors import InputError
from recsimu.evaluation.traffic import TrafficWindow, measure_traffic
from recsimu.evaluation.user_table import USERS_FILE, UserTable, order_like_simulator
from recsimu.simulation.simulator import Simulator
from recsimu.storage.transaction import Transaction

ITEMS_FILE = "items.parquet"
CALENDAR_FILE = "calendar.json"


class LogCalendar(BaseModel):
    """The content of CALENDAR_FILE. A log without dates has the defaults."""

    dates: tuple[date, date] | None = None
    """The first and the last day of the log, in UTC."""
    traffic: list[TrafficWindow] = []


def stage_log_details(
    run_directory: RunDirectory,
    transaction: Transaction,
    simulator: Simulator,
    *,
    log: Log,
    training_log: Log,
    items: ItemFeatures | None,
) -> None:
    """Add the users, the item features, the dates and the traffic to the transaction that commits `simulator`."""
    users = order_like_simulator(simulator, training_log)
    UserTable.from_log(training_log).select_users(users).save(transaction.stage_path(run_directory / USERS_FILE))
    if items is not None:
        features = pa.LargeListArray.from_arrays(items.offsets, pa.array(items.names, pa.string()).take(items.tokens))
        table = pa.table({"item": items.ids, "features": features})
        pyarrow.parquet.write_table(table, transaction.stage_path(run_directory / ITEMS_FILE))
    if log.time is not None and training_log.time is not None:
        first_day, last_day = np.array([log.time.min(), log.time.max()], "datetime64[ms]").astype("datetime64[D]")
        events = concatenate_ranges(training_log.offsets[users], training_log.lengths[users])
        traffic = measure_traffic(simulator, training_log.time[events])
        calendar = LogCalendar(dates=(first_day.item(), last_day.item()), traffic=traffic)
        transaction.stage_text(run_directory / CALENDAR_FILE, calendar.model_dump_json())


def load_calendar(run_directory: RunDirectory) -> LogCalendar:
    path = run_directory / CALENDAR_FILE
    try:
        return LogCalendar.model_validate_json(path.read_bytes()) if path.exists() else LogCalendar()
    except ValidationError as error:
        raise InputError(f"{path} is damaged. Restore it, or delete it to report no dates.") from error


def load_item_features(run_directory: RunDirectory) -> ItemFeatures | None:
    path = run_directory / ITEMS_FILE
    if not path.exists():
        return None
    try:
        table = pyarrow.parquet.read_table(path, columns=["item", "features"])
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is damaged. Restore it, or delete it to report no item features.") from error
    ids, features = (column.combine_chunks() for column in table.columns)
    tokens = pc.dictionary_encode(features.flatten())
    return ItemFeatures(
        ids, None, features.offsets.to_numpy(), tokens.indices.to_numpy(), tokens.dictionary.to_pylist()
    )
