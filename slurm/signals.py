"""Signals that ask a job to stop. The handler only sets a flag; the ranks act on it together, between steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
received_signals: list[int] = []


class Interrupted(Exception):
    """Training stopped early on request, and can be resumed."""


def _on_signal(number: int, _frame: FrameType | None) -> None:
    if number == signal.SIGINT and received_signals:
        raise KeyboardInterrupt
    received_signals.append(number)


def signals_deferred() -> bool:
    """Return whether stop signals are being recorded by `deferring_signals` rather than acted on."""
    return signal.getsignal(signal.SIGTERM) is _on_signal


def wants_requeue() -> bool:
    """Return whether a stop signal other than Ctrl-C arrived. Ctrl-C is a person's wish to stop."""
    return any(number != signal.SIGINT for number in received_signals)


@contextmanager
def deferring_signals() -> Iterator[None]:
    """Record stop signals in `received_signals` instead of dying of them. Ctrl-C after one still interrupts.

    Enter it before slow imports, so that an early signal is not fatal. It may be nested.
    """
    if threading.current_thread() is not threading.main_thread() or signals_deferred():
        yield
        return
    previous = {number: signal.signal(number, _on_signal) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        received_signals.clear()
