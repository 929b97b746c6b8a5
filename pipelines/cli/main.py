"""The entry point of the command line."""

import io
import os
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import cast

from ...slurm.signals import deferring_signals
from ..runtime.exit_status import status_of
from ..runtime.processes import exit_now


def run(arguments: Sequence[str]) -> int:
    """Run a command line and return its exit status."""
    started = time.monotonic()

    def work() -> int | None:
        with deferring_signals() if arguments[:1] in (["train"], ["tune"]) else nullcontext():
            from . import commands
            from .parser import parse

            command = parse(arguments)
            command.started = started
            return getattr(commands, command.command)(command)

    return status_of(work)


def main() -> None:
    """Run the command line of this process, and exit with its status."""
    # Every rank would repeat DDP's advice on its own options, which is not for our users.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    status = run(sys.argv[1:])
    if "torch" in sys.modules:
        exit_now(status)
    sys.exit(status)
