import json
import re
import shlex
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import cli, last_state

from quorank.data.errors import QuorankError
from quorank.pipelines.cli.main import run as main
from quorank.pipelines.cli.submit import submit
from quorank.pipelines.evaluation.evaluate import evaluate
from quorank.pipelines.rank import rank
from quorank.pipelines.runs.capacity import plan
from quorank.pipelines.runs.run import Run
from quorank.pipelines.settings import Cluster, load_settings
from quorank.pipelines.train import train
from quorank.slurm.environment import external_place
from quorank.slurm.script import job_script
from quorank.slurm.settings import Resources, seconds_in


@pytest.fixture
def quorank(capsys, data, run, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(line):
        words = shlex.split(line.format(data=data.folder, run=run, model=model))
        return main(words), *capsys.readouterr()

    return call


def test_the_demo_trains_on_two_ranks_and_prints_its_results(tmp_path):
    done = cli("demo", "--out", tmp_path / "demo")
    assert done.returncode == 0, done.stderr
    gauc = {
        name: float(value) for name, value in re.findall(r"^ *(logged order|base|adapted) +(0\.\d+)", done.stdout, re.M)
    }
    assert gauc["logged order"] + 0.1 < gauc["base"] < gauc["adapted"]
    assert "synthetic" in done.stdout
    assert "compression" in done.stderr and "Warning" not in done.stderr
    assert len(list(Run.open(tmp_path / "demo" / "run").best_checkpoint().glob("*.distcp"))) == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train {data} --out r --model.encodr sasrec", "no setting model.encodr; did you mean model.encoder?"),
        ("train {data} --out r --max_history 5", "did you mean data.max_history?"),
        ("train {data} --out r --model.encoder sasrek", "did you mean sasrec?"),
        ("train {data} --out r --model.encoder no.such:Class", "cannot be imported"),
        ("train {data} --out r --model.dim 30", "model.dim is '30'"),
        ("train {data} --out r --embedding.compression lots", "embedding.compression is 'lots'"),
        ("train {data} --out r --embedding.compression 500", "cannot be met"),
        ("train {data} --out r --embedding.tables.item.kind magic", "magic"),
        ("train {data} --out r --data.max_history 5000", "4096"),
        ("train {data} --out r --base.max_epochs 0", "base.max_epochs"),
        ("train {data} --out r --devices 0", "--devices is 0"),
        ("train {data} --out r --config none.yaml", "none.yaml cannot be read"),
        ("train nowhere --out r", "nowhere is not a prepared data set"),
        ("train {data}", "--out"),
        ("prepare none.csv --out d", "none.csv does not exist"),
        ("prepare none.csv --out d --itmes x", "did you mean --items?"),
        ("prepare none.csv --out d --encoding klingon", "--encoding is 'klingon'"),
        ("evaluate {data}", "is not a run"),
        ("export {run} --out {model}", "already exists"),
        ("rank {run} x.csv --out y.parquet", "is not an exported model"),
        ("rank {model} x.csv --out y.csv", "must be a .parquet"),
        ("status nowhere", "is not a run"),
        ("submit --dry-run -- status {run}", "after the --"),
        ("submit --dry-run -- train {data} --out r --model.dimm 8", "did you mean model.dim?"),
        ("submit --dry-run -- prepare {data}/catalogue/item.parquet --out d", "no column 'user_id'"),
        (
            "submit --dry-run --gpus-per-node 8 -- train {data} --out r --devices 4",
            "--devices is 4, but --gpus-per-node 8",
        ),
        ("submit --dry-run --time soon -- train {data} --out r", "--time is 'soon'"),
        ("submit --dry-run --ntasks=3 -- train {data} --out r", "set by Quorank"),
        ("submit --dry-run --account 'a\necho hi' -- train {data} --out r", "line break"),
    ],
)
def test_a_mistake_gets_one_line_and_status_two_and_writes_nothing(quorank, tmp_path, line, message):
    status, _, errors = quorank(line)
    assert (status, errors.count("\n")) == (2, 1)
    assert message in errors
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "line", ["--help", "train --help", "submit --dry-run -- train {data} --out {out}", "status {run}", "plan {data}"]
)
def test_login_node_commands_import_no_torch(data, run, tmp_path, line):
    program = "import sys; sys.modules['torch'] = None; from quorank.pipelines.cli.main import run; "
    program += "sys.exit(run(sys.argv[1:]))"
    words = line.format(data=data.folder, run=run, out=tmp_path / "run").split()
    done = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout


def test_flags_override_the_config_file(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "model: {encoder: SASRec, dim: 32}\nbase.learning_rate: 1e-4\nbase: {max_steps: null}"
    )
    settings = load_settings(tmp_path / "c.yaml", {"model.dim": "16", "embedding.tables.item.compression": "8"})
    assert (settings.model.encoder, settings.model.dim, settings.base.learning_rate) == ("sasrec", 16, 1e-4)
    assert settings.embedding.of("item").compression == 8


def test_a_profile_gives_defaults_that_flags_override(quorank, tmp_path):
    (tmp_path / "c.yaml").write_text(
        "time: 4:00:00\npartition: a\ngpus-per-node: 8\nsetup: module load cuda\nsbatch: [--qos=high]"
    )
    status, script, _ = quorank("submit --profile c.yaml --partition b --exclusive --dry-run -- train {data} --out r")
    assert status == 0
    for option in (
        "time=4:00:00",
        "partition=b",
        "gres=gpu:8",
        "ntasks-per-node=8",
        "qos=high",
        "exclusive",
        "signal=USR1@120",
    ):
        assert f"#SBATCH --{option}\n" in script
    assert "\nmodule load cuda\n" in script


def test_every_value_reaches_the_job_as_it_was_typed(data, tmp_path):
    name = "$(touch x); `touch y` 'a' \"b\" \\ * \n#"
    (job,) = submit(["train", str(data.folder), "--out", str(tmp_path / "r"), "--wandb.name", name], dry_run=True)
    printing = job.script.replace("\nsrun ", "\nprintf '%s\\0' ")
    assert (
        subprocess.run(["bash", "-c", printing], cwd=tmp_path, capture_output=True, text=True).stdout.split("\0")[-2]
        == name
    )
    assert not list(tmp_path.iterdir())


def test_slurm_times():
    times = ["90", "1:30", "2:00:30", "1-2", "1-2:03", "1-2:03:04"]
    assert [seconds_in(time) for time in times] == [5400, 90, 7230, 93_600, 93_780, 93_784]
    assert Resources(adapter_gpus_per_node=0, nodes=4).for_adapter().gpus_per_node == 0


def test_a_plan_gives_the_sizes_that_training_allocates(data, run, model):
    result = plan(data.folder, Cluster(), Run.open(run).settings)
    held = sum(tensor.nbytes for name, tensor in last_state(run).items() if name.startswith("tables."))
    assert result.configured.table_bytes == held < result.full.table_bytes


def test_a_plan_says_when_it_will_not_fit(quorank):
    status, output, _ = quorank("plan --items 1000000000 --devices 2 --embedding.compression 16 --gpu-memory 141GB")
    configured, full = output.split("Without QR")
    assert status == 0 and "It fits" in configured and "row_wise" in configured
    # Half of the rows, each with 128 weights, their running mean and an accumulator.
    assert f"{5e8 * 4 * 257 / 2**30:.1f} GiB of tables" in full and "will not fit: each GPU needs" in full
    assert "sent per GPU and step" in configured
    with pytest.raises(QuorankError, match="--items"):
        plan(None)


def test_evaluate_prints_json_whose_slices_add_up(quorank):
    status, output, _ = quorank("evaluate {run} --json --devices 1 --report report.html")
    result = json.loads(output)
    gauc = {system: metrics["gauc"] for system, metrics in result["systems"].items()}
    assert status == 0 and list(result["samplers"]) == ["popularity", "uniform", "item-to-item"]
    assert gauc["gain"]["mean"] == pytest.approx(gauc["adapted"]["mean"] - gauc["base"]["mean"])
    assert gauc["gain"]["margin"] < gauc["base"]["margin"]
    assert gauc["base without history"]["mean"] != gauc["base"]["mean"]
    for kind, slices in result["slices"].items():
        # Under `--split last` every user has training events.
        assert list(slices) == ["known"] if kind == "user" else len(slices) > 1
        total = sum(part["requests"] * part["systems"]["base"]["gauc"]["mean"] for part in slices.values())
        assert total == pytest.approx(result["requests"] * gauc["base"]["mean"])


def test_the_report_is_self_contained_and_keeps_text_as_text(run, tmp_path):
    label = "<script>$x^$</script>"
    rows = [{"history": [1], "candidates": [2, 3], "labels": [1, flag], "source": label} for flag in (0, 0, 1)]
    (tmp_path / "r.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = evaluate(run, tmp_path / "r.jsonl", 1, report=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert (result.requests, result.skipped, list(result.slices["candidate source"])) == (2, 1, [label])
    assert page.count("<svg") == 7
    assert "<script" not in page and "&lt;script&gt;$x^$" in page
    assert not re.search(r'(src|href)="(?!#)', page)


@pytest.mark.parametrize(
    ("nodes", "batch", "host"),
    [
        ("gpu[07-09,12],big3", False, "gpu07"),
        ("a,b[1-2]", False, "a"),
        ("r[1-2]n[3,4]", False, "r1n3"),
        ("a,b", True, "127.0.0.9"),
    ],
)
def test_ranks_meet_on_the_node_of_rank_zero(monkeypatch, nodes, batch, host):
    step = {"STEP_NUM_TASKS": 4, "STEP_TASKS_PER_NODE": "1(x4)", "PROCID": 2, "LOCALID": 0, "JOB_ID": 5, "STEP_ID": 0}
    for name, value in (
        step | {"STEP_NODELIST": nodes, "JOB_NODELIST": nodes, "LAUNCH_NODE_IPADDR": "127.0.0.9"}
    ).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("ENVIRONMENT", "BATCH" if batch else "")
    assert external_place().rendezvous == f"tcp://{host}:10020"


def test_a_further_generic_resource_keeps_the_gpus(tmp_path):
    script = job_script(Resources(gpus_per_node=4, sbatch=("--gres=scratch:100",)), ["train"], tmp_path)
    assert re.findall(r"--gres=\S+", script) == ["--gres=gpu:4,scratch:100"]


def test_a_stage_that_the_run_lacks_is_refused(data, tmp_path):
    with pytest.raises(QuorankError, match="the only stage is adapter"):
        train(data.folder, tmp_path, load_settings(None, {"adapter.schedule": "joint"}), stage="base")


def test_files_that_only_look_like_ours_are_kept(data, model, tmp_path):
    for name in (".lock", "config.yaml", "notes.txt"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(QuorankError, match="not a run"):
        train(data.folder, tmp_path)
    theirs = pa.table({"history": [[1]], "candidates": [[2]], "scores": [[0.5]], "ranked": [[2]]})
    pq.write_table(theirs, tmp_path / "requests.parquet")
    with pytest.raises(QuorankError, match="not an earlier ranking"):
        rank(model, tmp_path / "requests.parquet", tmp_path / "requests.parquet")
