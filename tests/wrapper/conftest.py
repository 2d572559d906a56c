import warnings

import pytest


@pytest.fixture(autouse=True)
def no_unasked_advice():
    """Falling back to equal shards would hide a fault, so a test must expect the warning."""
    advice = "(?s).*(batch_dims|reduction=|loss_count|multiple_of|is left out)"
    with warnings.catch_warnings():
        warnings.filterwarnings("error", advice, append=True)  # a test's own marks come first
        yield
