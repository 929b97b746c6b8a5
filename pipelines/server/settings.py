"""The server's settings and limits. Imports no web framework."""

import os
from ipaddress import ip_address
from pathlib import Path

from pydantic import Field

from ...data.errors import QuorankError
from ...data.settings import Section

TOKEN_VARIABLE = "QUORANK_TOKEN"
MAX_BODY_BYTES, MAX_BODY_SECONDS = 4 << 20, 30
MAX_HEAD_BYTES = 64 << 10
MAX_LISTED = 10_000
"""Of a request's candidates, rows or events."""
MAX_IDS = 100_000
"""In a history, or in a list of items to allow or exclude."""
MAX_PADDED = 1_000_000
"""A request's candidates or rows, times the most values that one of them has in a feature."""
MAX_TEXT = 1024
"""Characters of an id or a time."""
MAX_WAITING, MAX_WAITING_BYTES = 1024, 64 << 20
"""Of the requests that have come and are not yet answered."""
_SHORTEST_TOKEN = 16


class ServerSettings(Section):
    """These settings say where `serve` listens, and where it keeps events."""

    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on. Any but loopback needs a token."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on, or 0 for any free one."""
    log: str | None = None
    """Events in the columns given to `prepare`, from which requests get their histories. It is only read."""
    posted: str | None = None
    """The folder in which to store the events that are posted. By default LOG.posted."""
    token_file: Path | None = None
    """A file with the token that clients must send. By default it is in $QUORANK_TOKEN, if there is one."""
    device: str = Field(default="cpu", pattern=r"^(cpu|cuda(:\d+)?)$")
    """Where to score: cpu, cuda or cuda:N."""

    def token(self) -> bytes | None:
        """Read the token, and refuse to go without one where other machines could connect."""
        if self.token_file is not None:
            token, source = self.token_file.read_bytes().strip(), f"--token-file {self.token_file}"
        elif token := os.fsencode(os.environ.get(TOKEN_VARIABLE, "")).strip():
            source = TOKEN_VARIABLE
        elif _is_loopback(self.host):
            return None
        else:
            raise QuorankError(
                f"--host {self.host} is not loopback, so it needs a token; set {TOKEN_VARIABLE} or give --token-file"
            )
        if len(token) < _SHORTEST_TOKEN or not all(0x20 < byte < 0x7F for byte in token):
            raise QuorankError(f"{source} must hold one word of at least {_SHORTEST_TOKEN} ASCII characters")
        return token


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
