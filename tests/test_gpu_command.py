"""`benchmarks/gpu.py` must run where only torch, Lightning, Numba, pyarrow and its wheels are."""

import subprocess
import sys
from pathlib import Path

ABSENT = ("torchrec", "fbgemm_gpu", "optuna", "wandb", "matplotlib", "safetensors", "scipy", "transformers")


def test_it_passes_its_checks_without_the_packages_that_training_does_not_need():
    script = Path(__file__).parents[1] / "benchmarks" / "gpu.py"
    code = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({ABSENT})); sys.path.insert(0, {str(script.parent)!r}); "
        f"runpy.run_path({str(script)!r}, run_name='__main__')"
    )
    options = ["--device", "cpu", "--no-compile", "--models", "lists", "--only", "checks"]
    done = subprocess.run([sys.executable, "-c", code, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("ok: loss") == done.stdout.count("ok: exact") == 2
