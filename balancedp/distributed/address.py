"""This module finds the address at which the other hosts can reach this rank's gloo group.

gloo listens wherever the hostname resolves to, which on Debian is the loopback address 127.0.1.1.
"""

import ipaddress
import os
import socket
from typing import Any

import torch

_DISCARD = 9  # any port will do, since nothing is sent


def master_of(store: Any) -> str | None:
    """The master is the host that every rank has reached already."""
    dist: Any = torch.distributed  # whose stubs lack the stores
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else os.environ.get("MASTER_ADDR")


def gloo_address(store: Any, rank: int, size: int, master: str | None) -> dict[str, str]:
    """The result has the keywords of gloo's `create_device`, or none if its own choice is good."""
    named = _outside(_resolved(socket.gethostname()))
    own = named or _route_to(master)
    store.set(f"address/{rank}", own or "-")
    if named or os.environ.get("GLOO_SOCKET_IFNAME"):
        return {}
    if interface := _nccl_interface():
        return {"interface": interface}
    if own is None:  # this is the master's host, where its name is the loopback address too
        others = (store.get(f"address/{k}").decode() for k in range(size))
        own = _route_to(next((each for each in others if each != "-"), None))
    return {"hostname": own} if own else {}


def _nccl_interface() -> str | None:
    """NCCL's variable has prefixes, or whole names after "=". After "^" it only rules some out."""
    wanted = os.environ.get("NCCL_SOCKET_IFNAME", "")
    names = [name for _, name in socket.if_nameindex()] if wanted else []
    for prefix in filter(None, wanted.removeprefix("=").split(",")):
        found = [n for n in names if n == prefix or (n.startswith(prefix) and wanted[0] != "=")]
        if found and wanted[0] != "^":
            return min(found)
    return None


def _resolved(host: str | None) -> str | None:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM) if host else []
    except OSError:
        return None
    return str(found[0][4][0]) if found else None


def _outside(address: str | None) -> str | None:
    found = ipaddress.ip_address(address) if address else None
    return None if found is None or found.is_loopback or found.is_unspecified else address


def _route_to(host: str | None) -> str | None:
    """The result is this host's end of the route to `host`."""
    if (address := _outside(_resolved(host))) is None:
        return None
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as unused:
            unused.connect((address, _DISCARD))
            return _outside(unused.getsockname()[0])
    except OSError:
        return None
