"""What `submit` asks of the cluster, in dry runs."""

import re

import pytest

from quorank.pipelines.cli.submit import submit
from quorank.slurm.settings import Resources


@pytest.mark.parametrize(
    ("resources", "settings", "cpus"),
    [
        ({}, [], [["4", "4"]]),
        ({"adapter_gpus_per_node": 0}, ["--data.workers", "5"], [["8", "8"], []]),
        ({"cpus_per_task": 2}, ["--data.workers", "5"], [["2", "2"]]),
    ],
)
def test_a_gpu_task_gets_the_cpus_that_its_loader_needs(data, tmp_path, resources, settings, cpus):
    jobs = submit(["train", str(data.folder), "--out", str(tmp_path), *settings], Resources(**resources), dry_run=True)
    assert [re.findall(r"--cpus-per-task=(\d+)", job.script) for job in jobs] == cpus


def test_an_export_is_one_task_without_a_gpu(run, tmp_path):
    (job,) = submit(["export", str(run), "--out", str(tmp_path)], Resources(nodes=2, gpus_per_node=8), dry_run=True)
    assert "--nodes=1" in job.script and "--ntasks-per-node=1" in job.script and "--gres" not in job.script
