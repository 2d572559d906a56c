"""These tests change which simulated devices are peers."""

import pytest

from balancedp.comm import side_streams


@pytest.fixture(autouse=True)
def no_memory_of_peers():
    side_streams._are_peers.cache_clear()
    yield
    side_streams._are_peers.cache_clear()
