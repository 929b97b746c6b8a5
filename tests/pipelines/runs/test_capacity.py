"""What `plan` predicts, against what real ranks hold and send."""

import subprocess
import sys

import pytest
from helpers import SMALL

from quorank.modules.encoders.base import CausalEncoder, encoder_class
from quorank.modules.registry import ENCODERS, ENCODERS_NOT_CAUSAL
from quorank.pipelines.runs.capacity import plan
from quorank.pipelines.runs.dense_size import dense_weights
from quorank.pipelines.runs.planning import plan_run
from quorank.pipelines.runtime.launch import launch
from quorank.pipelines.settings import Cluster, TrainerSettings, settings_from


def test_two_ranks_hold_and_send_what_was_planned(data, planted, tmp_path):
    lists = SMALL | {"embedding.tables.item.placement": "sharded", "model.dim": 64, "adapter.dim": 32}
    cases = [(data, lists, "base"), (data, lists, "adapter"), (planted[1], {"base.batch_size": 256}, "base")]
    for number, (own, values, _) in enumerate(cases):
        (tmp_path / str(number)).mkdir()
        plan_run(own.folder, tmp_path / str(number), settings_from(values)).write()
    runs = [(tmp_path / str(number), stage) for number, (*_, stage) in enumerate(cases)]
    usages = launch("benchmarks.rank_usage:measure", (runs,), 2, TrainerSettings(threads=1, accelerator="cpu"))
    for (own, values, stage), usage in zip(cases, usages, strict=True):
        planned = plan(own.folder, Cluster(devices=2), settings_from(values)).configured
        assert [step.sent for step in planned.steps if step.stage == stage] == [pytest.approx(usage.sent, rel=0.2)]
        assert stage == "adapter" or planned.device_bytes == pytest.approx(usage.held, rel=0.25)


@pytest.mark.parametrize("name", ENCODERS)
def test_planning_knows_each_encoder_without_building_it(name):
    settings, kind = settings_from({"model.encoder": name, "model.interaction": "dot"}), encoder_class(name)
    weights = sum(parameter.numel() for parameter in kind(settings.model, 50).parameters())
    assert dense_weights(None, settings, "base") == pytest.approx(weights, rel=0.25)
    assert issubclass(kind, CausalEncoder) == (name not in ENCODERS_NOT_CAUSAL)


def test_planning_imports_no_torch(data):
    code = (
        "import sys; from quorank.pipelines.runs.capacity import Cluster, plan; "
        "assert plan(sys.argv[1], Cluster(devices=4, items=10**8)).configured.steps[0].rows; "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, data.folder], check=True)
