"""The local metrics file: one JSON object a line."""

import json
from pathlib import Path
from typing import Any

HISTORY = "history.jsonl"


def read_history(run: Path) -> list[dict[str, Any]]:
    """Return the rows of a run's metrics file, oldest first. A line that a kill cut short is left out."""
    path = run / HISTORY
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}\n")]
