"""Jobs in processes of their own, so that one that crashes or hangs costs only its own result."""

import json
import multiprocessing
import os
import signal
import time
import traceback
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any


class Job:
    """A job starts at once. It is forked, so its parent must not have touched the GPU."""

    def __init__(self, folder: Path, deadline: float, work: Callable[..., Any], *arguments: Any) -> None:
        self._deadline, self._log = deadline, folder / f"{uuid.uuid4().hex}.log"
        self._process = multiprocessing.get_context("fork").Process(target=self._run, args=(work, arguments))
        self.failure: str | None = None
        if time.monotonic() < deadline:
            self._process.start()

    def _run(self, work: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        # The group holds the compiler's workers too.
        os.setpgid(0, 0)
        with self._log.open("w") as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        try:
            self._log.with_suffix(".json").write_text(json.dumps(work(*arguments)))
        except Exception:
            traceback.print_exc()

    def stop(self) -> None:
        """End the job and all that it started."""
        if self._process.pid:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def result(self) -> Any:
        """Wait for the job's result. Without one, `failure` holds the end of its output."""
        if self._process.pid is None:
            self.failure = "no time was left to start it"
            return None
        # `join` with a timeout waits on a pipe, which the compiler's workers may hold open.
        while self._process.is_alive() and time.monotonic() < self._deadline:
            time.sleep(0.1)
        ending = "it ran out of time" if self._process.is_alive() else f"exit code {self._process.exitcode}"
        self.stop()
        if self._log.with_suffix(".json").exists():
            return json.loads(self._log.with_suffix(".json").read_text())
        self.failure = "\n".join([*self._log.read_text(errors="replace").splitlines()[-25:], ending])
        return None
