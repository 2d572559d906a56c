"""This module cuts shards into micro-batches."""

from collections.abc import Sequence

from balancedp.planning.plan import Granularity, Sizes


def cut_shard(size: int, cap: int, granularity: Granularity) -> Sizes:
    """The result is the fewest legal pieces of at most `cap` samples, as equal as they can be.

    Equal pieces keep the shapes few. A piece exceeds `cap` only where no legal cut exists.
    """
    if size <= cap:
        return (size,) if size else ()
    units, extra = divmod(size, granularity.step)
    most = max(granularity.units, cap // granularity.step)
    passes = max(1, min(-(-units // most), units // granularity.units))
    pieces = _deal(units, passes, granularity.step)
    if pieces[-1] and pieces[-1] + extra > cap:
        if extra >= granularity.smallest:
            return (*pieces, extra)
        # The remainder is too small to run alone, so it takes some steps with it.
        last = (max(cap, granularity.least) - extra) // granularity.step
        last = min(last, units - passes * granularity.units)
        if last * granularity.step + extra >= granularity.smallest:
            last = max(
                min(last, units // (passes + 1)),
                -((extra - granularity.smallest) // granularity.step),
            )
            return (*_deal(units - last, passes, granularity.step), last * granularity.step + extra)
    pieces[-1] += extra
    return tuple(pieces)


def _deal(units: int, passes: int, step: int) -> list[int]:
    each, larger = divmod(units, passes)
    return [(each + (k < larger)) * step for k in range(passes)]


def fit_in_one_pass(sizes: Sizes, caps: Sequence[int], granularity: Granularity) -> Sizes:
    """This moves what exceeds a device's cap to devices with room.

    The sizes stay unchanged if there is too little.
    """
    if all(size <= cap for size, cap in zip(sizes, caps, strict=True)):
        return sizes
    roomiest = sorted(range(len(caps)), key=lambda k: -caps[k])
    working = [k for k in roomiest if sizes[k] and caps[k]]
    idle = [k for k in roomiest if k not in working]
    # An idle device is idle for a reason, so it joins only if the others cannot cope.
    teams = [working + idle[:count] for count in range(len(idle) + 1)]
    for team in (*teams, *(roomiest[:count] for count in range(len(caps), 0, -1))):
        for odd in sorted(team, key=lambda k: not sizes[k] % granularity.step):
            fitted = _fit(sizes, caps, granularity, team, odd)
            if fitted is not None:
                return fitted
    return sizes


def _fit(
    sizes: Sizes, caps: Sequence[int], granularity: Granularity, team: list[int], odd: int
) -> Sizes | None:
    """This finds legal sizes near `sizes` for all of `team`, with the remainder on device `odd`."""
    step = granularity.step
    units, extra = divmod(sum(sizes), step)
    extras = {k: extra * (k == odd) for k in team}
    low = {k: max(0, -((extras[k] - granularity.smallest) // step)) for k in team}
    high = {k: (caps[k] - extras[k]) // step for k in team}
    if any(low[k] > high[k] for k in team) or not sum(low.values()) <= units <= sum(high.values()):
        return None
    counts = {k: min(max(sizes[k] // step, low[k]), high[k]) for k in team}
    for k in sorted(team, key=lambda k: counts[k] - high[k]):
        counts[k] = min(max(counts[k] + units - sum(counts.values()), low[k]), high[k])
    return tuple(counts[k] * step + extras[k] if k in counts else 0 for k in range(len(sizes)))
