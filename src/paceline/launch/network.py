"""Choosing the network card on which gloo can reach the other machines."""

import ipaddress
import socket
from pathlib import Path

import psutil

from paceline.config import environment


def card_for_gloo(main_address: str | None) -> str | None:
    """The value for `GLOO_SOCKET_IFNAME`, or None if the user has set that or gloo's own choice will do.

    gloo goes by this machine's name, which many systems map to the loopback device. A card that has been named for
    NCCL or by SageMaker comes first, and then the one that leads to the main rank.
    """
    if environment.text("GLOO_SOCKET_IFNAME"):
        return None
    named = environment.text("NCCL_SOCKET_IFNAME") or environment.text("SM_NETWORK_INTERFACE_NAME")
    allowed = _cards_matching(named) if named else []
    if not allowed and _host_name_is_reachable():
        return None
    routed = _card_towards(main_address) if main_address else None
    if routed in allowed or not allowed:
        return routed
    is_exclusion = str(named).startswith("^")
    return None if is_exclusion and _host_name_is_reachable() else allowed[0]


def can_listen(host: str, port: int) -> bool:
    """Whether this machine has that address, and the port is free."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except OSError:
        return False
    return True


def _cards_matching(pattern: str) -> list[str]:
    """In NCCL's notation: beginnings of names, or whole names after `=`. After `^`, they are the ones to leave out."""
    excludes = pattern.startswith("^")
    pattern = pattern.removeprefix("^")
    is_exact = pattern.startswith("=")
    names = [name.strip() for name in pattern.removeprefix("=").split(",") if name.strip()]
    usable = [card for card, addresses in _addresses().items() if addresses]
    matching = [card for name in names for card in usable if (card == name if is_exact else card.startswith(name))]
    if not excludes:
        return matching
    others = [card for card in usable if card not in matching]
    return sorted(others, key=_is_loopback)


def _is_loopback(card: str) -> bool:
    return ipaddress.ip_address(_addresses()[card][0]).is_loopback


def _outer_card() -> str | None:
    """That of the default route, or else the first that is no loopback device."""
    table = Path("/proc/net/route")
    routes = [line.split() for line in table.read_text().splitlines()] if table.exists() else []
    by_default = [card for card, destination, *_ in routes if destination == "00000000"]
    cards = [card for card, addresses in _addresses().items() if addresses and not _is_loopback(card)]
    return min(cards, key=lambda card: card not in by_default, default=None)


def _addresses() -> dict[str, list[str]]:
    """Each card's, without those that hold only on its own link."""
    families = (socket.AF_INET, socket.AF_INET6)
    return {
        card: [entry.address for entry in entries if entry.family in families and "%" not in entry.address]
        for card, entries in psutil.net_if_addrs().items()
    }


def _host_name_is_reachable() -> bool:
    try:
        named = socket.gethostbyname(socket.gethostname())
    except OSError:
        return False  # gloo then takes the loopback device.
    return not ipaddress.ip_address(named).is_loopback and can_listen(named, 0)


def _card_towards(address: str) -> str | None:
    try:
        family, *_, target = socket.getaddrinfo(address, environment.DEFAULT_PORT, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # This looks up the route, and sends nothing.
            own = probe.getsockname()[0]
    except OSError:  # Then gloo's choice stands, and it reports what it cannot reach.
        return None
    card = next((card for card, addresses in _addresses().items() if own in addresses), None)
    if card and _is_loopback(card) and not address.startswith(("127.", "localhost", "::1")):
        return _outer_card() or card  # This is the main rank's machine, whose name leads elsewhere on the others.
    return card
