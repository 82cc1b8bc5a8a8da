from unittest.mock import patch

import pytest

from recsimu.features.registry import FEATURES


@pytest.fixture(scope="module", autouse=True)
def restore_feature_registry():
    """Later tests send the registry to Ray workers, which cannot import the blocks that these tests define."""
    with patch.dict(FEATURES._entries):
        yield
