"""Size limits of a log, and the catalogue limit that float32 item indices impose."""

import numpy as np
import pyarrow as pa
import pytest
from log_tables import generate_columns
from simulators import get_log

import recsimu
from recsimu.data import limits as data_limits
from recsimu.errors import InputError
from recsimu.ingest import limits as ingest_limits
from recsimu.ingest.reader import read_log
from recsimu.worlds.catalog import WORLDS


def build_item_table(item_count):
    return pa.table({"item": [f"i{index}" for index in range(item_count)], "genre": ["a", "b"] * (item_count // 2)})


@pytest.mark.parametrize("limit_name", ["MAX_EVENTS", "MAX_ITEMS", "MAX_CLASSES", "MAX_USER_EVENTS"])
def test_log_above_a_limit_is_rejected(monkeypatch, limit_name):
    monkeypatch.setattr(ingest_limits, limit_name, 2)
    with pytest.raises(InputError, match="the limit is 2"):
        read_log(generate_columns())


def test_max_items_is_the_last_consecutive_float32_integer():
    indices = np.arange(data_limits.MAX_ITEMS - 1000, data_limits.MAX_ITEMS + 2)
    assert indices[indices.astype(np.float32) != indices].tolist() == [data_limits.MAX_ITEMS + 1]


def test_world_above_the_catalog_limit_is_rejected():
    with pytest.raises(InputError, match="16,777,217 items in the catalogue, and the limit is 16,777,216"):
        WORLDS["shop"](items=2**24 + 1)


def test_catalog_limit_applies_to_the_union_of_log_and_item_table(monkeypatch):
    log = get_log("repeats")
    item_table = build_item_table(120)
    monkeypatch.setattr(data_limits, "MAX_ITEMS", 110)
    with pytest.raises(InputError, match="120 items in the catalogue"):
        recsimu.fit(log, items=recsimu.read_items(item_table.slice(80)), members=1, passes=0.1)
    simulator = recsimu.fit(log, items=recsimu.read_items(item_table.slice(0, 100)), members=1, passes=0.1)
    assert len(simulator.with_items(item_table.slice(100, 10)).item_ids) == 110
    with pytest.raises(InputError, match="111 items in the catalogue"):
        simulator.with_items(item_table.slice(100, 11))
