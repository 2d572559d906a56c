import pytest
import simgpu

from balancedp.comm import side_streams


@pytest.fixture(params=["peers", "no peers", "corrupt", "some peers"])
def links(request, monkeypatch):
    """Each way that a copy can travel. Slow devices keep the streams apart in time, too."""
    for index in range(4):
        simgpu.configure(index, slowdown=0.5, link_bytes_per_s=1e9)
    if request.param == "corrupt":
        simgpu.configure(1, corrupt_peer_copies=True)
    elif request.param != "peers":
        some = request.param == "some peers"
        monkeypatch.setattr(
            side_streams, "_are_peers", lambda a, b: some and 2 not in (a.index, b.index)
        )
    return request.param
