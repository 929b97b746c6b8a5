"""Import Lightning without the packages that its TorchMetrics would load just because they are installed."""

import importlib
import sys
from typing import Any

_UNUSED = ("transformers", "matplotlib", "scipy", "torchvision", "torchaudio", "nltk")
"""Together they take longer to import than a day's update takes to train."""


def _is_our_process() -> bool:
    main = getattr(sys.modules["__main__"], "__spec__", None)
    return "quorank.pipelines.cli.main" in sys.modules or (main is not None and main.name.startswith("quorank."))


def import_lightning() -> None:
    """Hide those packages while Lightning loads. A user's own program is left alone, since it may want such metrics."""
    modules: dict[str, Any] = sys.modules
    hidden = [name for name in _UNUSED if name not in modules] if _is_our_process() else []
    modules.update(dict.fromkeys(hidden))
    try:
        importlib.import_module("pytorch_lightning")
    finally:
        for name in hidden:
            del modules[name]
