"""Run the manual's commands and code, in order, on small stand-ins for the files that it names."""

import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from helpers import held_out_requests

from quorank.data.synthetic import write_synthetic_log, write_synthetic_table
from quorank.pipelines.cli.main import run as quorank
from quorank.pipelines.settings import settings_from

ROOT = Path(__file__).parents[1]
PAGES = [
    "README.md",
    *(
        f"docs/{name}.md"
        for name in (
            "install",
            "data",
            "traffic",
            "embeddings",
            "catalogue",
            "model",
            "training",
            "updating",
            "cluster",
        )
    ),
    "docs/gpu.md",
    "docs/files.md",
    "docs/ranking.md",
    "docs/explain.md",
    "docs/recommend.md",
    "docs/storage.md",
    "docs/new-items.md",
    "docs/compare.md",
    "docs/tables.md",
    "docs/tuning.md",
    "docs/architecture.md",
]
OTHER_PAGES = ["docs/serve.md"]
"""test_daily.py runs this one."""
BENCHMARK_PAGES = [
    "docs/accuracy.md",
    "docs/speed.md",
    "docs/step.md",
    *(f"docs/{n}-results.md" for n in ("catalogue", "serving", "table", "traffic", "tuning")),
]
PATH = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "lo"}


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def lines(block):
    return block.replace("\\\n", " ").splitlines()


def write_inputs(folder):
    log, items = (pq.read_table(path) for path in write_synthetic_log(folder / "source", 120, 100, mean_events=10))
    rows = [row | {"device": ["phone", "desk"][place % 2]} for place, row in enumerate(log.to_pylist())]
    lists = [
        {key: row[key] for key in ("user_id", "timestamp", "device")}
        | {"candidates": [row["item_id"], 98, 99], "labels": [1, 0, 0]}
        for row in rows[::2]
    ]
    shown = [
        {
            "request_id": number,
            "user_id": r["user_id"],
            "timestamp": r["timestamp"],
            "item_id": item,
            "clicked": label,
            "price": item / 7,
            "seconds": label * item / 3,
            "position": item % 3,
        }
        for number, r in enumerate(lists)
        for item, label in zip(r["candidates"], r["labels"], strict=True)
    ]
    requests = [row | {"history": [1, 2]} for row in lists[:20]]
    tables = {
        "log.csv": rows,
        "today.csv": [row | {"timestamp": row["timestamp"] + 10**7} for row in rows[::5]],
        "items.csv": items.to_pylist(),
        "users.csv": [{"user_id": user, "plan": user % 3} for user in range(120)],
        "stock.csv": [{"item_id": item, "in_stock": item % 4 > 0, "price": item / 2} for item in range(80)],
        "shown.csv": shown,
        "requests.csv": [{"user_id": 1, "device": "phone", "history": "1|2", "candidates": "3|4"}],
        "ratings.csv": [
            {"userId": r["user_id"], "movieId": r["item_id"], "rating": 4.0, "timestamp": r["timestamp"]} for r in rows
        ],
        "movies.csv": [{"movieId": item, "title": f"Film, {item}", "genres": "Drama|War"} for item in range(100)],
    }
    for name, table in tables.items():
        pyarrow.csv.write_csv(pa.Table.from_pylist(table), folder / name)
    pq.write_table(pa.Table.from_pylist(lists), folder / "lists.parquet")
    pq.write_table(pa.Table.from_pylist(requests), folder / "lists-with-history.parquet")
    (folder / "requests.jsonl").write_text("\n".join(map(json.dumps, requests)))
    (folder / "ratings.dat").write_text("".join(f"{r['user_id']}::{r['item_id']}::5::{r['timestamp']}\n" for r in rows))
    with zipfile.ZipFile(folder / "ml-latest-small.zip", "w") as archive:
        for name in ("ratings.csv", "movies.csv"):
            archive.write(folder / name, f"ml-latest-small/{name}")
    clicks = pq.read_table(write_synthetic_table(folder / "source" / "clicks.parquet", 1500, noise=2))
    clicks = clicks.rename_columns({"label": "clicked", "noise0": "shop", "noise1": "price"})
    pyarrow.csv.write_csv(clicks, folder / "clicks.csv")
    pyarrow.csv.write_csv(clicks.drop_columns("clicked")[:20], folder / "new-clicks.csv")
    headless = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t")
    pyarrow.csv.write_csv(clicks.select(["clicked", "shop", "price"]), folder / "criteo.txt", headless)
    shutil.copytree(ROOT / "configs", folder / "configs")


def run_line(line):
    words = shlex.split(line, comments=True)
    if words[0] == "curl":
        assert Path(Path(words[-1]).name).exists(), "the download has no stand-in"
    elif words[0] == "make":  # These would run the tests from inside the tests.
        subprocess.run(["make", "--dry-run", "--directory", ROOT, *words[1:]], check=True, capture_output=True)
    elif words[:2] == ["python", "tests/faults.py"]:  # test_faults.py makes the kills.
        assert words[2] in subprocess.check_output([sys.executable, ROOT / words[1], "--help"], text=True)
    elif words[0] == "quorank":
        if "tune" in words:  # A budget is there to be used up.
            words += ["--max-trials", "2", "--workers", "0"]
        # test_slurm.py has the cluster. Here a job is checked, and its command is then run in place.
        commands = (
            [["submit", "--dry-run", *words[2:]], words[words.index("--") + 1 :]]
            if words[1] == "submit"
            else [words[1:]]
        )
        for command in commands[:1] if "--dry-run" in words else commands:
            assert quorank(command) == 0, line
    else:
        subprocess.run(line, shell=True, check=True, env=os.environ | PATH, timeout=300)


def test_every_command_and_snippet_of_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    write_inputs(tmp_path)
    for page in PAGES:
        for language, block in blocks(page):
            if language == "python":
                exec(block, {})
            else:
                for line in lines(block):
                    run_line(line)
    assert pq.read_table(tmp_path / "ranked.parquet").num_rows == 20
    assert json.loads((tmp_path / "final" / "metrics.json").read_text())["finished"]


def stand_in_for_catalogues(benchmark, folder, monkeypatch):
    """One short run of a small log stands for every run, and a weak point for the peer's curves."""

    def briefly(*words):
        short = ["--base.max_steps", "2", "--adapter.max_steps", "2", "--model.dim", "8"] if words[0] == "train" else []
        assert quorank([*map(str, words), *short]) == 0
        return 1.0, 1.0

    source = folder / "catalogues" / "beauty"
    write_synthetic_log(source, 60, 100)
    pq.write_table(pa.table({"history": [[1, 2], [3]], "target": [4, 5]}), source / "requests.parquet")
    one, place = benchmark.Bench.run, benchmark.Bench.folder
    monkeypatch.setattr(benchmark, "quorank", briefly)
    monkeypatch.setattr(benchmark, "DOCS", folder)
    monkeypatch.setattr(benchmark.Bench, "folder", lambda self, *_: place(self, "beauty", ("--seed", 0)))
    monkeypatch.setattr(benchmark.Bench, "run", lambda self, *_: one(self, "beauty", ("--seed", 0))._replace(base=1))
    monkeypatch.setattr(benchmark.Bench, "peer", lambda *_: {"validation": 0, "requests": 0, "seconds": 1})


@pytest.mark.parametrize("page", BENCHMARK_PAGES)
def test_the_benchmark_commands_run(data, tmp_path, monkeypatch, page):
    ((_, block),) = blocks(page)
    _, script, *arguments = shlex.split(block)
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    benchmark = importlib.import_module(Path(script).stem)
    for name in ("movielens-1m", "amazon-beauty", "movietweetings"):
        write_synthetic_log(tmp_path / "logs" / name, 200, 9000)
        pq.write_table(
            pa.Table.from_pylist(held_out_requests(data)[:10]), tmp_path / "logs" / name / "requests.parquet"
        )
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / page, tmp_path)
    monkeypatch.setattr("pages.DOCS", tmp_path)
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    if page == "docs/accuracy.md":
        short = {"base.max_steps": 1, "adapter.max_steps": 1}
        monkeypatch.setattr(benchmark, "settings_from", lambda values: settings_from(short | values))
        monkeypatch.setattr(benchmark, "ProcessPoolExecutor", lambda jobs: nullcontext(SimpleNamespace(map=map)))
    elif page == "docs/catalogue-results.md":
        stand_in_for_catalogues(benchmark, tmp_path, monkeypatch)
    elif page == "docs/serving-results.md":
        # The earlier release is not installed here.
        for name, result in {"write_inputs": None, "make": None, "medians": (1, 2), "seconds_to_score": 1}.items():
            monkeypatch.setattr(benchmark, name, lambda *_, result=result, **__: result)
        monkeypatch.setattr(os, "environ", dict(os.environ))
    elif page == "docs/step.md":
        # The earlier releases are not installed here, so this one stands in for them.
        ours = benchmark.Side("ours", [sys.executable], tmp_path, settings={"data.shared_negatives": 0})
        monkeypatch.setattr(benchmark.Side, "data", lambda *_: data.folder)
        measured = ours.probe(0)
        monkeypatch.setattr(benchmark.Side, "probe", lambda *_: measured)
        sys.argv += ["--only", "loader"]
    elif page == "docs/speed.md":
        monkeypatch.setattr("contests.embedding_bag._IDS", [2000, 5000])
        sys.argv += ["--only", "bags"]
    elif page == "docs/traffic-results.md":
        monkeypatch.setattr("window_statistics.EVENTS", (2000, 20_000))
        sys.argv += ["--only", "statistics"]
    elif page == "docs/table-results.md":
        monkeypatch.setattr(benchmark, "write_synthetic_table", lambda path, rows: write_synthetic_table(path, 999, 0))
        sys.argv += ["--only", "planted"]
    else:
        result = {"best": 0.5, "test": 0.5, "final": 0.5, "trials": 1, "used": 1, "curve": [(1, 0.5)]}
        monkeypatch.setattr(benchmark, "prepare_data", lambda *arguments: None)
        monkeypatch.setattr(benchmark, "measure", lambda *arguments: result)
        monkeypatch.setattr(benchmark, "ProcessPoolExecutor", lambda *_, **__: nullcontext(SimpleNamespace(map=map)))
    benchmark.main()
    written, before = (tmp_path / Path(page).name).read_text(), (ROOT / page).read_text()
    assert written != before and written.count("\n| ") == before.count("\n| ")


def test_every_page_is_run_and_its_links_lead_somewhere():
    assert {*PAGES, *OTHER_PAGES, *BENCHMARK_PAGES} == {
        "README.md",
        *(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md")),
    }
    for page in [*PAGES, *OTHER_PAGES, *BENCHMARK_PAGES]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
            path = (ROOT / page).parent / target if target else ROOT / page
            assert path.exists(), target
            if anchor:
                assert anchor in [
                    re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
                    for title in re.findall(r"^#+ (.*)", path.read_text(), re.M)
                ]


def test_the_planned_figures_are_what_plan_prints(capsys):
    (line,) = [
        line for _, block in blocks("docs/cluster.md") for line in lines(block) if line.startswith("quorank plan")
    ]
    run_line(line)
    printed = capsys.readouterr().out
    sizes = re.findall(r"[\d.]+ [MG]iB", (ROOT / "docs/cluster.md").read_text())
    assert len(sizes) == 9 and all(size in printed for size in sizes)


def test_pip_installs_every_source_file_under_one_namespace(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "clone", ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info")
    )
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", f"{source}[cpu,cuda,onnx]"], check=True)
    site = tmp_path / "site" / "quorank"
    expected = {
        path.relative_to(ROOT)
        for name in ("data", "modules", "pipelines", "slurm")
        for path in (ROOT / name).rglob("*.py")
    }
    assert {path.relative_to(site) for path in site.rglob("*.py")} == expected
    assert sorted(path.name for path in site.parent.iterdir() if "-" not in path.name) == ["bin", "quorank"]
