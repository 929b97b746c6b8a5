"""Ranking by an export's graphs: what it imports, shares and remembers."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from quorank.pipelines.ranker import Ranker
from quorank.pipelines.serving import graph_scorer, graph_tracing
from quorank.pipelines.serving.graph_file import GRAPHS
from quorank.pipelines.serving.manifest import ExportManifest


def test_the_first_score_needs_neither_torch_nor_numba_nor_duckdb(model):
    code = (
        "import sys; from quorank.pipelines.ranker import Ranker;"
        f"print(Ranker.load({str(model)!r}).rank([1, 2], [3, 'new', 'newer'], 7).scores);"
        "print({'torch', 'numba', 'duckdb', 'onnx'} & sys.modules.keys())"
    )
    done = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == [str(Ranker.load(model).rank([1, 2], [3, "new", "newer"], 7).scores), "set()"]


def test_a_small_file_is_ranked_without_torch_or_numba(model, tmp_path):
    pq.write_table(pa.table({"history": [[1, 2]], "candidates": [[3, 4]]}), tmp_path / "in.parquet")
    code = (
        "import sys; from quorank.pipelines import rank; rank._may_have_gpus = lambda: False;"
        f"rank.rank({str(model)!r}, 'in.parquet', 'out.parquet'); assert not {{'torch', 'numba'}} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-P", "-c", code], cwd=tmp_path, check=True)
    expected = Ranker.load(model).rank([1, 2], [3, 4]).scores
    assert pq.read_table(tmp_path / "out.parquet")["scores"].to_pylist() == [pytest.approx(expected, abs=1e-6)]


def test_the_graphs_hold_no_weights_and_read_the_tables_in_place(model):
    ranker = Ranker.load(model)
    assert (model / GRAPHS).stat().st_size < 30_000
    known = ranker.item_ids[:20].to_pylist()
    before = Ranker.load(model).rank([], known).scores
    tables = [array for name, array in ranker.stored.members[0].items() if name.startswith("tables.item__q")]
    assert tables
    for table in tables:
        table *= 2
    assert ranker.rank([], known).scores != before


def test_threads_share_a_cache_of_items_that_keeps_starting_over(model, monkeypatch):
    rng, reference = np.random.default_rng(0), Ranker.load(model)
    requests = [(rng.integers(0, 1600, 8).tolist(), rng.integers(0, 1600, 1 + n % 70).tolist()) for n in range(200)]
    monkeypatch.setattr(graph_scorer, "_CACHE_BYTES", 8000)
    ranker = Ranker.load(model)
    with ThreadPoolExecutor(4) as pool:
        rankings = list(pool.map(lambda request: ranker.rank(*request), requests))
    for request, ranking in zip(requests, rankings, strict=True):
        np.testing.assert_allclose(ranking.scores, reference.rank(*request).scores, atol=1e-5)


def test_an_export_without_graphs_is_traced_once_and_again_if_the_cache_is_damaged(model, tmp_path, monkeypatch):
    older = shutil.copytree(model, tmp_path / "older", ignore=shutil.ignore_patterns(GRAPHS))
    manifest = ExportManifest.read(model)
    del manifest.files[GRAPHS]
    manifest.write(older)
    traces, trace = [], graph_tracing.trace_graphs
    monkeypatch.setattr(graph_tracing, "trace_graphs", lambda stored: traces.append(1) or trace(stored))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def traces_after_loading():
        assert Ranker.load(older).rank([1, 2], [3, 4]) == Ranker.load(model).rank([1, 2], [3, 4])
        return len(traces)

    assert [traces_after_loading(), traces_after_loading()] == [1, 1]
    (cached,) = (tmp_path / "cache" / "quorank").iterdir()
    cached.write_bytes(cached.read_bytes()[:-100])
    assert [traces_after_loading(), traces_after_loading()] == [2, 2]
    # This is in the zip file's list of names, which has no checksum.
    before, _, after = cached.read_bytes().rpartition(b"adapted.onnx")
    assert before
    cached.write_bytes(before + b"adapted.onny" + after)
    assert traces_after_loading() == 3
    monkeypatch.setenv("XDG_CACHE_HOME", str(cached))
    assert traces_after_loading() == 4
    # A container's user may have no home.
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.setattr("os.path.expanduser", str)
    monkeypatch.chdir(tmp_path)
    assert traces_after_loading() == 5
    assert {path.name for path in tmp_path.iterdir()} == {"older", "cache"}


def test_a_request_of_a_batch_scores_as_it_does_alone(model):
    ranker, rng = Ranker.load(model), np.random.default_rng(0)
    sizes = [(0, 3), (20, 0), (5, 3000), (2, 1), (9, 40), (1, 40)]
    requests = [
        {"history": rng.integers(0, 1600, h).tolist(), "candidates": rng.integers(0, 1600, c).tolist()}
        for h, c in sizes
    ]
    for request, ranking in zip(requests, ranker.rank_many(requests), strict=True):
        assert ranking.scores == pytest.approx(ranker.rank(**request).scores, abs=1e-5)
