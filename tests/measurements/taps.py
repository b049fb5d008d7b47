"""Makes a state entry of taps as an adapter does, from given arrays."""

import numpy as np

import oscilloscope as osc
from oscilloscope.arrays._tap_sites import Site
from oscilloscope.arrays._taps import Recording, capture, everything, fill, join
from tests.measurements.helpers import convert


def _captured(wanted, x, depth):
    if not depth:
        return capture(wanted, x)
    return osc.arrays.map_arrays(
        lambda *xs: osc.arrays.ops_for(xs).stack(xs), *(_captured(wanted, row, depth - 1) for row in x)
    )


def tapped(framework, calls, readers=None, loops=None, shares=None, key="activations"):
    """Each call is a dict of arrays. Only what the `readers` ask of `key` is kept; without any, everything."""
    parts = []
    for call in calls:
        around = {name: (loops or {}).get(name, ()) for name in call}
        sites = [Site(name, x.shape[len(around[name]) :], x.dtype, around[name]) for name, x in call.items()]
        recording = Recording(sites, np.zeros)
        for reader in readers or ():
            getattr(reader, "sample", reader)(osc.State(1, {key: recording}))
        requests = recording.requests if readers else everything(sites)
        rows = zip(requests, convert(framework, list(call.values())), around.values(), strict=True)
        parts.append(fill(sites, requests, [_captured(wanted, x, len(own)) for wanted, x, own in rows]))
    return join(parts, shares)
