"""A probe leaves the switches that all threads share as it found them."""

import threading
import warnings

import pytest
from reference import Around, mlp, rand

from balancedp._torch_compat import compiler_stance


def overlapping_probes(sim, meanwhile):
    """The first probe begins, the second begins, the first call ends, and `meanwhile` runs."""
    inside, go = [threading.Event(), threading.Event()], [threading.Event(), threading.Event()]

    def run(k):
        net = mlp()
        net.register_forward_pre_hook(lambda *_: inside[k].set() or (go[k].wait(60) and None))
        sim.wrap(net)(rand(8, 6))

    threads = [threading.Thread(target=run, args=(k,)) for k in range(2)]
    try:
        for thread, event in zip(threads, inside, strict=True):
            thread.start()
            assert event.wait(60)
        go[0].set()
        threads[0].join(60)
        meanwhile()
    finally:
        for thread, event in zip(threads, go, strict=True):
            event.set()
            thread.join(60)


def test_other_threads_keep_their_warnings_and_filters(sim):
    sim.wrap(mlp())(rand(8, 6))  # what it imports may add filters
    with warnings.catch_warnings(record=True, action="always") as caught:
        before = list(warnings.filters)
        overlapping_probes(sim, lambda: warnings.warn("mine", stacklevel=1))
        assert warnings.filters == before
    assert [str(each.message) for each in caught] == ["mine"]


def test_the_compilers_stance_lasts_until_the_last_probe_ends(sim):
    stances = []
    overlapping_probes(sim, lambda: stances.append(compiler_stance()))
    assert (stances, compiler_stance()) == (["force_eager"], "default")


@pytest.mark.filterwarnings("error")
def test_a_probe_is_silent_even_where_warnings_are_errors(sim):
    def body(self, x):
        if len(x) not in (30, 10):
            warnings.warn("an odd size", stacklevel=1)
        return self.net(x)

    model = sim.wrap(Around(body))
    model(rand(40, 6))
    assert model.plan.sizes == (30, 10)
