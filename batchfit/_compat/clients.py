"""Private parts of HTTP clients and trackers. Imports none of them."""

from collections.abc import Mapping
from typing import Any

AIOHTTP_REQUEST, BOTOCORE_CALL = "_request", "_make_api_call"


def destination_of(connection: Any) -> tuple[str, int]:
    """Of an ``http.client`` connection, beyond any proxy that it tunnels through."""
    return connection._tunnel_host or connection.host, connection._tunnel_port or connection.port


def base_url_of(session: Any) -> str:
    return str(session._base_url or "")


def lock_as_sweep(config: Any, values: Mapping[str, object]) -> None:
    """As a real W&B run does with the values of its sweep."""
    config.update_locked(values, "sweep", True)
