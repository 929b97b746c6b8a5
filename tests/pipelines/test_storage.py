"""Stored folders that are damaged, replaced, moved, read-only or on a full disk."""

import json
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from damage import blocks, damage_each_file, exported, uses_of
from helpers import small
from stored import SETTINGS, STEPS, store_model, study
from table_helpers import mixed, table_of, without

from quorank.data.dataset import Dataset
from quorank.data.errors import DamagedError, QuorankError
from quorank.data.folders import checksums
from quorank.pipelines.cli.main import run as quorank
from quorank.pipelines.evaluation.evaluate import evaluate
from quorank.pipelines.ranker import Ranker
from quorank.pipelines.runs.history import learning_curves, read_history
from quorank.pipelines.runs.progress import Progress, StageProgress
from quorank.pipelines.runs.run import Run, validated_folder
from quorank.pipelines.runs.status import status
from quorank.pipelines.serving import export as exporting
from quorank.pipelines.serving import exported_model
from quorank.pipelines.serving.export import export
from quorank.pipelines.train import train
from quorank.pipelines.tuning import tune as tuning
from quorank.pipelines.tuning.study import plan_study

REQUEST = {"history": [1, 2, 3], "candidates": list(range(4, 60))}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("stored")
    for kind in ("log", "table"):
        store_model(root, kind)
    study(root / "table/data", root / "table/study")
    return root


@pytest.fixture
def root(originals, tmp_path):
    """A copy, while the originals are gone."""
    copy, hidden = shutil.copytree(originals, tmp_path / "root"), originals.rename(tmp_path / "hidden")
    yield copy
    hidden.rename(originals)


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def make_older(folder):
    """Take out all that the last release did not store."""

    def strip(content):
        for key in ("checksum", *(["folder", "origin_ids", "settings", "files"] if "layouts" in content else [])):
            content.pop(key, None)
        content.get("files", {}).pop("block_checksums.npz", None)

    for path in folder.rglob("*.json"):
        edit(path, strip)


@pytest.mark.parametrize("folder", ["log/data", "table/data", "log/run", "log/model", "table/study"])
def test_each_damaged_file_gives_the_intact_result_or_is_named(root, folder):
    quick, _ = uses_of(root, folder.split("/")[0])[root / folder]
    tally = damage_each_file(root / folder, quick[:1])
    assert tally["refused"] and tally.keys() <= {"intact", "refused"}


def test_every_byte_of_a_split_is_checked_though_no_file_is_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("quorank.data.prepare.table.writing._BLOCK_CELLS", 12)
    data = table_of(tmp_path, without(mixed(100), "request", "amount", "tags"))
    path = data.folder / "test/part-00000.parquet"
    content, count = path.read_bytes(), len(data.sizes("test").rows)
    for at in range(0, len(content), 7):
        path.write_bytes(content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :])
        with pytest.raises(DamagedError, match=str(path)):
            list(map(Dataset(data.folder).read_block, ["test"] * count, range(count)))
    path.write_bytes(content[:20] + b"?" + content[21:])
    assert count > 1 and Dataset(data.folder).read_block("test", 1)


def test_a_run_that_is_copied_over_a_longer_one_is_not_mixed_with_it(root):
    train(root / "log/data", root / "short", small(STEPS | {"base.max_steps": 1}), 1)
    shutil.copytree(root / "short", root / "log/run", dirs_exist_ok=True)
    with pytest.raises(DamagedError, match="checkpoint of another run"):
        export(root / "log/run", root / "model")


def test_a_new_kind_of_file_in_a_run_is_covered(root, monkeypatch):
    write = Run._write_fixed_files
    monkeypatch.setattr(Run, "_write_fixed_files", lambda *given: write(*given) or (given[1] / "new").write_text("a"))
    train(root / "log/data", root / "run", SETTINGS["log"], 1)
    (root / "run/new").write_text("b")
    with pytest.raises(DamagedError, match="run/new is damaged"):
        export(root / "run", root / "model")


@pytest.mark.parametrize("command", [lambda run: evaluate(run, devices=1), status])
def test_a_changed_digit_in_the_history_is_refused_and_the_file_may_be_deleted(root, command):
    history = root / "log/run/history.jsonl"
    history.write_text(history.read_text().replace('"step": 2', '"step": 3'))
    with pytest.raises(DamagedError, match=r"history\.jsonl is damaged at line 1"):
        command(history.parent)
    history.unlink()
    assert status(history.parent).step == 4


def test_the_curves_outlast_the_history_and_follow_an_older_runs(root, monkeypatch):
    monkeypatch.setattr("quorank.pipelines.evaluation.evaluate.render_report", lambda *given: json.dumps(given[2]))
    run = root / "log/run"
    rows, stored = read_history(run), Run.open(run).progress().curves
    assert learning_curves(run, []) == rows and learning_curves(run, stored[1:]) == rows[:1] + stored[1:]
    (run / "history.jsonl").unlink()
    evaluate(run, devices=1)
    drawn = json.loads((run / "report.html").read_text())
    assert all(ours.items() <= row.items() for ours, row in zip(drawn, rows, strict=True))
    assert {"loss", "validation/gauc"} < drawn[-1].keys()


def test_a_long_runs_curves_are_thinned_evenly():
    progress = Progress(stages={"base": StageProgress()})
    for step in range(1, 20_001):
        progress.stages["base"].step = step
        progress.add_to_curves("base", {"loss": 1.0} | ({} if step % 999 else {"validation/auc": 0.5}))
    steps = [row["step"] for row in progress.curves]
    assert len(steps) <= 400 and (steps[0], steps[-1]) == (1, 20_000)
    assert max(later - step for step, later in pairwise(steps)) <= 400
    assert sum("validation/auc" in row for row in progress.curves) == 20


@pytest.mark.parametrize("harm", [lambda text: text.replace("0.0", "0.1", 1), lambda text: text.splitlines(True)[0]])
def test_a_study_does_not_go_on_from_a_damaged_journal(root, harm):
    journal = root / "table/study/journal.log"
    journal.write_text(harm(journal.read_text()))
    journal.with_name("outcome.json").unlink()
    with pytest.raises(DamagedError, match=r"journal\.log is damaged"):
        study(root / "table/data", journal.parent)


def test_folders_without_the_newer_checksums_open_even_when_moved(root):
    intact = blocks(root / "log/data", None), exported(root / "log/run", root / "before")
    make_older(root)
    assert (blocks(root / "log/data", None), exported(root / "log/run", root / "after")) == intact
    assert Ranker.load(root / "log/model").rank(**REQUEST) == Ranker.load(root / "after").rank(**REQUEST)
    part = root / "log/data/train/part-00000.parquet"
    part.write_bytes(part.read_bytes().replace(b"items", b"itemz"))
    with pytest.raises(DamagedError, match=str(part)):
        blocks(root / "log/data", None)


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize(
    "change", [lambda spec: spec["model"].update(hidden=4), lambda spec: spec["layouts"].pop(), dict.clear]
)
def test_an_edited_export_is_refused_by_name(root, change, older):
    if older:
        make_older(root / "log/model")
    edit(root / "log/model/model.json", lambda content: change(content["spec"]))
    with pytest.raises(DamagedError, match=r"model\.json"):
        Ranker.load(root / "log/model")


def test_a_loaded_model_outlives_whatever_happens_to_its_folder(root, model):
    folder = root / "log/model"
    expected, rankers = Ranker.load(folder).rank(**REQUEST), [Ranker.load(folder) for _ in range(2)]
    assert str(folder) not in Path("/proc/self/maps").read_text()
    shutil.copytree(model, folder, dirs_exist_ok=True)
    assert rankers[0].rank(**REQUEST) == expected
    for name in checksums(folder):
        (folder / name).write_bytes(b"")
    assert rankers[1].rank(**REQUEST) == expected


def test_an_export_that_is_overwritten_while_it_loads_is_refused(root, model, monkeypatch):
    folder, build = root / "log/model", exported_model.read_row_maps

    def overwrite_first(*arguments, **options):
        shutil.copytree(model / "rows", folder / "rows", dirs_exist_ok=True)
        return build(*arguments, **options)

    monkeypatch.setattr(exported_model, "read_row_maps", overwrite_first)
    with pytest.raises(DamagedError, match="changed while it was being read"):
        Ranker.load(folder)


def test_code_that_an_export_names_is_imported_only_if_allowed(root, monkeypatch, capsys):
    monkeypatch.syspath_prepend(root)
    (root / "their_code.py").write_text("from examples.own_encoder import DecayedMean")
    train(root / "log/data", root / "run", small(STEPS | {"model.encoder": "their_code:DecayedMean"}), 1)
    model = export(root / "run", root / "model")
    del sys.modules["their_code"]
    line = f"rank {model} {root}/log/requests.parquet --devices 1 --out {root}/scores.parquet".split()
    with pytest.raises(QuorankError, match="allow_code=True"):
        Ranker.load(model)
    assert quorank(line) == 2 and "--allow-code" in capsys.readouterr().err and "their_code" not in sys.modules
    assert quorank([*line, "--allow-code"]) == 0 and pq.read_table(root / "scores.parquet")
    assert Ranker.load(model, allow_code=True).rank(**REQUEST).ranked


def test_threads_lose_no_count(root):
    class Yielding(Counter):
        def __getitem__(self, name):
            """Let other threads run between the reading of a count and its writing."""
            count = super().__getitem__(name)
            time.sleep(1e-4)
            return count

    ranker = Ranker.load(root / "log/model")
    ranker.tally.__class__ = Yielding
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: ranker.rank([1], [2, "new"]), range(100)))
    assert [ranker.tally[name] for name in ("requests", "candidates", "unknown candidates")] == [100, 200, 100]


def test_runs_find_their_own_data_and_origin_though_others_lie_where_they_were(root, data):
    train(root / "log/data", root / "log/next", SETTINGS["log"], 1, init=root / "log/run")
    before = exported(root / "log/next", root / "before")
    moved = (root / "log").rename(root / "moved")
    shutil.copytree(data.folder, root / "log/data")
    train(moved / "data", root / "log/run", SETTINGS["log"], 1)
    assert exported(moved / "next", root / "after") == before
    assert Run.open(moved / "next").origin("init").folder == moved / "run"
    shutil.rmtree(moved / "run")
    with pytest.raises(QuorankError, match="is no longer the run that"):
        Run.open(moved / "next").origin("init")
    shutil.rmtree(root / "log")
    (moved / "data").rename(root / "elsewhere")
    with pytest.raises(QuorankError, match="say where it is with `quorank train DATA"):
        export(moved / "next", root / "never")


def test_a_moved_study_keeps_its_own_results(root):
    first = root / "table/study"
    best = json.loads((first / "outcome.json").read_text())["best"]
    # The copy says where it is now, and then another study takes that place.
    for run in (first / "run", validated_folder(first)):
        Run.open(run).write()
    old = first.rename(root / "table/old")
    study(table_of(root / "other", without(mixed(400, seed=1), "request", "amount")).folder, first)
    assert evaluate(old, devices=1, split="validation").systems["base"]["auc"].mean == pytest.approx(best)


def test_the_loser_of_a_race_for_a_study_changes_nothing(root, monkeypatch):
    other, out = table_of(root / "other", without(mixed(400, seed=1), "request", "amount")), root / "study"

    def overtaken(*arguments):
        planned = plan_study(*arguments)
        out.mkdir(exist_ok=True)
        shutil.copy(root / "table/study/study.json", out)
        return planned

    monkeypatch.setattr(tuning, "plan_study", overtaken)
    with pytest.raises(QuorankError, match="was started on other data"):
        study(other.folder, out)


def test_sigterm_ends_a_command_in_one_line_and_leaves_nothing(root, monkeypatch, capsys):
    monkeypatch.setattr(exporting, "checksums", lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        quorank(["export", str(root / "log/run"), "--out", str(root / "new/model")])
    assert capsys.readouterr().err == "quorank: stopped by SIGTERM; run the command again\n"
    assert not list((root / "new").iterdir())


def test_a_full_disk_and_a_read_only_one():
    private = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("this user cannot make a mount namespace")
    script = Path(__file__).parents[1] / "mounted.py"
    done = subprocess.run([*private, sys.executable, script, "--step", "9"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
