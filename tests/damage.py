"""Flip a bit in, truncate and delete each file of each stored folder in turn, and then use the folder.

Every use must give the result of the intact folder, or a refusal that names the file.

Usage: python tests/damage.py [--seed 0] [--quick] [FOLDER ...]
"""

import argparse
import io
import random
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from typing import get_args

import pyarrow.parquet as pq
from helpers import last_state
from stored import SETTINGS, store_model, store_stopped_run, store_stopped_study, study

from quorank.data.dataset import Dataset, Split
from quorank.data.errors import QuorankError
from quorank.data.folders import checksums
from quorank.data.prepare.prepare import prepare
from quorank.data.prepare.settings import PrepareSettings
from quorank.data.settings import RequestFormat
from quorank.data.transforms import FeatureList
from quorank.pipelines.evaluation.evaluate import evaluate
from quorank.pipelines.features import apply_features
from quorank.pipelines.rank import rank
from quorank.pipelines.runs.status import status
from quorank.pipelines.serving.export import export
from quorank.pipelines.serving.manifest import ExportManifest
from quorank.pipelines.settings import settings_from
from quorank.pipelines.train import train

IN_MEMORY = "/dev/shm" if Path("/dev/shm").is_dir() else None
"""On a disk, most of the time would go into flushing."""


def flip(path, rng):
    content = bytearray(path.read_bytes())
    if content:
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    path.write_bytes(content)


def truncate(path, rng):
    content = path.read_bytes()
    path.write_bytes(content[: rng.randrange(len(content) or 1)])


def delete(path, rng):
    path.unlink()


def blocks(data, out):
    data = Dataset(data)
    return [data.read_block(s, n).to_pydict() for s in get_args(Split) for n in range(len(data.sizes(s).rows))]


def appended(data, out):
    prepare(None, out, PrepareSettings(append=data))
    return Dataset(out).manifest.fingerprint


def with_features(data, out):
    apply_features(data, out, FeatureList.model_validate({"features": [{"column": "price", "buckets": 4}]}))
    return Dataset(out).manifest.fingerprint


def trained(data, settings, out, **origin):
    train(data, out, settings, 1, **origin)
    return {name: tensor.numpy().tobytes() for name, tensor in last_state(out).items()}


def evaluated(run, out, split="test"):
    page = out.with_suffix(".html")
    return evaluate(run, devices=1, split=split, report=page).model_dump_json(), page.read_text()


def exported(run, out):
    """An export's files and manifest, less the place of its training data, which moves with the run."""
    files, manifest = checksums(export(run, out)), ExportManifest.read(out)
    return files | {manifest.FILE: manifest.model_dump_json(exclude={"trained_on": {"data"}})}


def ranked(model, out):
    events = model.with_name("events.parquet")
    options = RequestFormat(log=str(events) if events.exists() else None)
    rank(model, model.with_name("requests.parquet"), out.with_suffix(".parquet"), devices=1, options=options)
    return pq.read_table(out.with_suffix(".parquet")).to_pydict()


def tuned(folder, trials, out):
    return study(folder.with_name("data"), folder, trials).model_dump_json(exclude={"seconds"})


def uses_of(root, kind):
    """Map each folder of a kind to its quick uses and its slow ones. A use is given a path that it may write to."""
    data, run, model, settings = root / kind / "data", root / kind / "run", root / kind / "model", SETTINGS[kind]
    uses = {
        data: (
            [partial(blocks, data), partial(exported, run)],
            [partial(appended, data), partial(trained, data, settings), partial(evaluated, run)],
        ),
        run: ([partial(exported, run), lambda out: status(run)], []),
        model: ([partial(ranked, model)], []),
    }
    if kind == "log":
        stopped = root / kind / "stopped-run"
        uses[run][1].extend(
            [
                partial(evaluated, run),
                partial(trained, data, settings, init=run),
                lambda out: trained(data, settings, run),
            ]
        )
        uses[stopped] = [], [lambda out: trained(data, settings_from({}), stopped)]
    if kind == "table":
        finished, stopped = root / kind / "study", root / kind / "stopped-study"
        uses[data][1].append(partial(with_features, data))
        uses[finished] = (
            [partial(exported, finished), partial(tuned, finished, 1)],
            [partial(evaluated, finished), partial(evaluated, finished, split="validation")],
        )
        uses[stopped] = [], [partial(tuned, stopped, 3)]
    return uses


def _restore(folder, files):
    """Undo the damage, and whatever a use has written."""
    wanted = {*files, *(parent for path in files for parent in path.parents)}
    for path in sorted(set(folder.rglob("*")) - wanted, reverse=True):
        path.rmdir() if path.is_dir() else path.unlink()
    for path, content in files.items():
        if not path.exists() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


def _result(use):
    with tempfile.TemporaryDirectory(dir=IN_MEMORY) as name, redirect_stderr(io.StringIO()):
        return use(Path(name, "out"))


def _verdict(use, intact, path):
    try:
        return "intact" if _result(use) == intact else "WRONG: another result"
    except QuorankError as error:
        named = str(path) in str(error) or (path.name in str(error) and str(path.parent) in str(error))
        return "refused" if named and "\n" not in str(error) else f"WRONG: {error}"
    except Exception as error:
        return f"WRONG: {error!r}"


def damage_each_file(folder, uses, seed=0):
    """Return the number of cases by verdict. A wrong one is described. The folder is left as it was."""
    rng, tally = random.Random(seed), Counter()
    files = {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}
    for number, use in enumerate(uses):
        intact = _result(use)
        for path in files:
            for harm in (flip, truncate, delete):
                _restore(folder, files)
                harm(path, rng)
                verdict = _verdict(use, intact, path)
                tally[verdict if verdict.islower() else f"{verdict} (use {number}, {harm.__name__} {path})"] += 1
        _restore(folder, files)
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", metavar="FOLDER", help="Such as log/run. By default all.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="Leave out the uses that prepare, train or evaluate.")
    options, total = parser.parse_args(), Counter()
    with tempfile.TemporaryDirectory(dir=IN_MEMORY) as name:
        root = Path(name).resolve()
        with redirect_stderr(io.StringIO()):
            for kind in SETTINGS:
                store_model(root, kind)
            study(root / "table/data", root / "table/study")
            store_stopped_run(root / "log/data", root / "log/stopped-run")
            store_stopped_study(root / "table/data", root / "table/stopped-study")
        for kind in SETTINGS:
            for folder, (quick, slow) in uses_of(root, kind).items():
                uses, name = quick if options.quick else quick + slow, str(folder.relative_to(root))
                if uses and name in (options.folders or [name]):
                    tally = damage_each_file(folder, uses, options.seed)
                    print(name, *(f"{count} {what}" for what, count in tally.items()), sep="\n  ", flush=True)
                    total += tally
    wrong = total.total() - total["intact"] - total["refused"]
    print(f"{total.total()} cases: {total['intact']} intact, {total['refused']} refused by name, {wrong} wrong")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
