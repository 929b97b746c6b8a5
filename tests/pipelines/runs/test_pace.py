"""The batch, learning rates and warm-up that follow the ranks and the data."""

import json
import math

import pytest
from helpers import SMALL, prepared

from quorank.data.records import sealed, unsealed
from quorank.pipelines.runs.pace import choose_pace
from quorank.pipelines.runs.planning import plan_run
from quorank.pipelines.runs.run import Run
from quorank.pipelines.runtime.launch import launch
from quorank.pipelines.settings import settings_from
from quorank.pipelines.train import train

AUTO = {name: value for name, value in SMALL.items() if not name.endswith(("batch_size", "learning_rate"))}
BRIEF = AUTO | {"base.max_steps": 2, "adapter.max_steps": 2, "validation.max_requests": 10}


def pace(data, folder, stage="base", ranks=1, **given):
    run = plan_run(data.folder, folder, settings_from({n.replace("__", "."): v for n, v in given.items()}))
    return choose_pace(run.data, run.settings, stage, ranks)


def test_one_rank_has_the_rates_of_its_kind_of_data_and_no_warm_up(data, planted, tmp_path):
    lists, catalogue = pace(data, tmp_path, data__shared_negatives=0), pace(data, tmp_path)
    scale = math.sqrt(lists.batch_size / 512)
    assert lists.batch_size == max(data.manifest.report.requests["train"] // 128, 32) == catalogue.batch_size
    assert (lists.learning_rate, lists.table_learning_rate) == pytest.approx((0.003 * scale, 0.05 * scale))
    assert (catalogue.learning_rate, catalogue.table_learning_rate) == (lists.learning_rate, 0.1)
    assert pace(data, tmp_path, "adapter").learning_rate == 0.006
    table = pace(planted[1], tmp_path)
    assert (table.learning_rate, table.table_learning_rate) == (0.003, 0.075)
    assert not any(own.warmup_steps for own in (lists, catalogue, table))


@pytest.mark.parametrize("of_table", [False, True])
def test_the_ranks_decide_only_the_batch(data, planted, tmp_path, of_table):
    data = planted[1] if of_table else data
    one, four, many = (pace(data, tmp_path, ranks=ranks) for ranks in (1, 4, 64))
    assert (four.batch_size, many.batch_size) == (4 * one.batch_size, 8 * one.batch_size)
    lists = [pace(data, tmp_path, ranks=ranks, data__shared_negatives=0) for ranks in (1, 4)]
    for name in ("learning_rate", "table_learning_rate"):
        assert getattr(lists[1], name) == pytest.approx(2 * getattr(lists[0], name))
        assert getattr(four, name) == pytest.approx((2 if of_table else 1) * getattr(one, name))
    assert 0 < four.warmup_steps < many.warmup_steps
    for ranks in (1, 16):
        assert pace(data, tmp_path, "base", ranks, base__batch_size=four.batch_size) == four.model_copy(
            update={"ranks": ranks}
        )
    given = pace(data, tmp_path, ranks=4, base__learning_rate=0.003, base__table_learning_rate=0.075)
    assert (given.learning_rate, given.table_learning_rate, given.warmup_steps) == (0.003, 0.075, 0)


def started_for(ranks, data, folder, stages):
    """Settle some stages for so many ranks, and train the first on one."""
    run = plan_run(data.folder, folder, settings_from(BRIEF))
    run.settle_paces(stages, ranks)
    run.write()
    launch("quorank.pipelines.training.stages:train_stages", (run.folder, ["base"]), 1, run.settings.trainer)
    return run


def test_a_run_keeps_its_pace_on_other_ranks_and_in_a_refit(data, tmp_path):
    planned = started_for(4, data, tmp_path / "run", ["base", "adapter"])
    train(data.folder, planned.folder, settings_from({"adapter.learning_rate": 0.02}), 1)
    run = Run.open(planned.folder)
    assert run.pace("base") == planned.pace("base") == choose_pace(data, run.settings, "base", 4)
    assert (run.pace("adapter").batch_size, run.pace("adapter").learning_rate) == (4 * 32, 0.02)
    targets = data.manifest.report.requests["train"]
    assert run.progress().stages["base"].steps_per_epoch == -(-targets // run.pace("base").batch_size)

    everything = prepared(tmp_path / "all", None, append=data.folder, split="none")
    refit = plan_run(everything.folder, tmp_path / "refit", settings_from({}), refit=run.folder)
    refit.settle_paces(["base"], 1)
    assert refit.pace("base").batch_size == 4 * choose_pace(everything, run.settings, "base").batch_size


def test_a_stage_that_is_a_job_of_its_own_follows_that_jobs_ranks(data, tmp_path):
    started_for(4, data, tmp_path, ["base"])
    train(data.folder, tmp_path, devices=1, stage="adapter")
    assert [own.ranks for own in Run.open(tmp_path).manifest.paces.values()] == [4, 1]


def test_an_older_run_goes_on_as_it_was(data, tmp_path):
    plan_run(data.folder, tmp_path, settings_from(AUTO | {"base.batch_size": 8192})).write()
    content = unsealed(json.loads((tmp_path / "run.json").read_text()))
    del content["paces"], content["scales"]
    (tmp_path / "run.json").write_text(json.dumps(sealed(content | {"format_version": 3})))
    for _ in range(2):
        run = Run.open(tmp_path)
        run.settle_paces(["base", "adapter"], 8)
        assert [tuple(run.pace(stage).model_dump(exclude={"growth"}).values()) for stage in ("base", "adapter")] == [
            (8192, 0.006, 0.1, 0, 1),
            (32, 0.003, 0.05, 0, 1),
        ]
        run.write()
