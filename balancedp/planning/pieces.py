"""Cuts shards into micro-batches."""

from collections.abc import Sequence

from balancedp.planning.plan import Grain, Sizes


def cut_shard(size: int, cap: int, grain: Grain) -> Sizes:
    """The fewest legal pieces of at most `cap` samples, as equal as they can be.

    Equal pieces keep the shapes few. A piece exceeds `cap` only where no legal cut exists.
    """
    if size <= cap:
        return (size,) if size else ()
    units, extra = divmod(size, grain.step)
    most = max(grain.units, cap // grain.step)
    passes = max(1, min(-(-units // most), units // grain.units))
    each, larger = divmod(units, passes)
    pieces = [(each + (k < larger)) * grain.step for k in range(passes)]
    if pieces[-1] and pieces[-1] + extra > cap and extra >= grain.smallest:
        return (*pieces, extra)
    pieces[-1] += extra
    return tuple(pieces)


def fit_in_one_pass(sizes: Sizes, caps: Sequence[int], grain: Grain) -> Sizes:
    """Moves what exceeds a device's cap to devices with room; unchanged if there is too little."""
    fitted = list(sizes)
    for giver, cap in enumerate(caps):
        for taker in sorted(range(len(caps)), key=lambda k: fitted[k] - caps[k]):
            wanted = -(-(fitted[giver] - cap) // grain.step) * grain.step
            if wanted <= 0:
                break
            wanted = max(wanted, grain.least - fitted[taker])
            moved = min(wanted, (caps[taker] - fitted[taker]) // grain.step * grain.step)
            if 0 < moved <= fitted[giver]:
                fitted[giver] -= moved
                fitted[taker] += moved
    legal = all(n == 0 or grain.smallest <= n <= cap for n, cap in zip(fitted, caps, strict=True))
    return tuple(fitted) if legal else sizes
