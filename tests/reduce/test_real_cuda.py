"""What only a real GPU can show. The values are checked by test_values.py's bodies."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from balancedp.reduce import reduction_path, weighted_sum

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:balancedp uses")]


@pytest.fixture
def ones():
    assert reduction_path(torch.device("cuda")).startswith("compiled CUDA kernel")
    return torch.ones(100_000, device="cuda")


def test_every_card_from_a_new_thread():
    for index in range(torch.cuda.device_count()):
        values = torch.ones(1000, device=f"cuda:{index}")
        assert reduction_path(values.device).startswith("compiled CUDA kernel")
        with ThreadPoolExecutor(1) as pool:
            pool.submit(weighted_sum, [values, values], [1, 2], out=values).result()
        assert (values == 3).all()


def test_it_is_ordered_on_the_current_stream(ones):
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        ones.fill_(5)
        assert (weighted_sum([ones], [2]) == 10).all()


def test_no_kind_of_weights_makes_the_host_wait(ones):
    kinds = [[1.0, 2.0], torch.tensor([1, 2]), torch.tensor([1, 2], device="cuda")]
    torch.cuda.set_sync_debug_mode("error")
    try:
        totals = [weighted_sum([ones, ones], weights) for weights in kinds]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (torch.stack(totals) == 3).all()


def test_it_can_be_captured_in_a_graph(ones):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        weighted_sum([ones], [2], out=ones)
    graph.replay()
    graph.replay()
    assert (ones == 4).all()
