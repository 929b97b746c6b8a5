"""Check training on a GPU against the CPU, then measure its speed and how busy the GPU is, beside the plain recipe.

It makes its own data, needs no installed Quorank, and ends within ten minutes. docs/gpu.md says how to run it on a
machine that has only torch, Lightning, Numba and pyarrow. This file imports none of them before it has looked.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import zipfile
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / ".whl"
INSTALLED = ("torch", "pytorch_lightning", "numba", "pyarrow")
CARRIED = ("pydantic", "duckdb")
"""Settings and manifests are pydantic's models, and `prepare` sorts a log with DuckDB."""
PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_26_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64")


def pack(python: str) -> None:
    """Download the wheels that a bare x86-64 machine with this version of Python lacks."""
    for wheel in WHEELS.glob("*.whl"):
        wheel.unlink()
    options = ["--quiet", "--only-binary=:all:", f"--python-version={python}", *(f"--platform={p}" for p in PLATFORMS)]
    where = [f"--constraint={ROOT / 'constraints.txt'}", f"--dest={WHEELS}"]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, *where, *CARRIED], check=True)
    print(f"{WHEELS} holds {sum(wheel.stat().st_size for wheel in WHEELS.glob('*.whl')) / 2**20:.0f} MiB of wheels")


def make_importable(site: Path) -> None:
    """Make this checkout importable as `quorank`, and unpack the wheels if they are needed. Nothing is installed."""
    if missing := [name for name in INSTALLED if not find_spec(name)]:
        refuse(f"{', '.join(missing)} must be installed")
    site.mkdir()
    (site / "quorank").symlink_to(ROOT)
    if missing := [name for name in CARRIED if not find_spec(name)]:
        python, wheels = sys.version_info[:2], sorted(WHEELS.glob("*.whl"))
        built = [wheel.name.lower() for wheel in wheels if "-cp{}{}-".format(*python) in wheel.name]
        if not all(any(own.startswith(name) for own in built) for name in missing):
            refuse(
                f"neither this Python nor {WHEELS} has {' and '.join(missing)}; where pip can download, run "
                f"`python benchmarks/gpu.py --pack {python[0]}.{python[1]}`, and bring that folder along"
            )
        for wheel in wheels:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
    sys.path.insert(0, str(site))


def refuse(message: str) -> NoReturn:
    print(f"gpu.py: {message}", file=sys.stderr)
    raise SystemExit(2)


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pack", metavar="3.N", help="Only download the wheels for that Python into .whl/.")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses, at small sizes.")
    parser.add_argument("--models", nargs="+", choices=("lists", "catalogue"), default=["lists", "catalogue"])
    parser.add_argument("--only", choices=("checks", "speed"))
    parser.add_argument("--no-compile", action="store_true", help="Leave out all that compiles.")
    parser.add_argument("--batch", type=int, help="Requests in a timed step. [16,384; 64 on a CPU]")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="A setting of timed runs.")
    parser.add_argument("--seconds", type=float, default=570, help="What has not ended by then fails. [570]")
    options = parser.parse_args()
    if options.pack:
        pack(options.pack)
        return 0
    with tempfile.TemporaryDirectory(prefix="quorank-gpu-") as work:
        make_importable(Path(work) / "site")
        from on_gpu.session import Session

        from quorank.data.errors import QuorankError

        try:
            return 0 if Session(options, Path(work), started + options.seconds).run() else 1
        except QuorankError as error:
            refuse(str(error))


if __name__ == "__main__":
    sys.exit(main())
