"""`quorank serve`: run a server until a signal stops it."""

import logging
import signal
import time
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..runtime.exit_status import FAILED
from ..serve import serve
from ..server.settings import ServerSettings
from .parser import options_of


def serve_until_stopped(command: Namespace, loading: Mapping[str, Any]) -> int:
    """Print the server's address once it is ready, and return the exit status."""
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("quorank.serve").setLevel(logging.INFO)
    settings = options_of(ServerSettings, command)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt), serve(command.model, settings, **loading) as server:
            print(f"Serving {command.model} at {server.url}", flush=True)
            # An interrupted `join` would leave the thread marked as ended while it still answers.
            while server.thread.is_alive():
                time.sleep(0.2)
            return FAILED
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0
