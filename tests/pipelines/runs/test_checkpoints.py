"""Staging and writing a checkpoint."""

import threading

import pytest
import torch
from helpers import assert_same_state

from quorank.pipelines.runs import checkpoint_writer
from quorank.pipelines.runs.checkpoints import Checkpoints, all_finite, read_state
from quorank.pipelines.runs.progress import Progress, StageProgress
from quorank.pipelines.runs.staging import Staging
from quorank.pipelines.runtime.world import joined
from quorank.pipelines.settings import TrainerSettings
from quorank.slurm.environment import Place


def some_state(device="cpu"):
    state = {
        "table": torch.randn(3000, 100),
        "view": torch.randn(9, 7)[2:5].T,
        "step": torch.tensor(3.0),
        "flags": torch.tensor([True, False, True]),
        "none": torch.zeros(0, 4),
    }
    return {name: tensor.to(device) for name, tensor in state.items()}


@pytest.mark.parametrize("ended", [False, True])
def test_no_later_step_changes_what_is_saved(tmp_path, monkeypatch, ended):
    changed, write, expected = threading.Event(), checkpoint_writer.Writer.write_data, {}
    monkeypatch.setattr(checkpoint_writer, "_MOST_CACHED", 1 << 19)
    monkeypatch.setattr(
        checkpoint_writer.Writer, "write_data", lambda *args: (ended or changed.wait(60)) and write(*args)
    )
    with joined(Place(), TrainerSettings(threads=1)) as world:
        checkpoints, state = Checkpoints(tmp_path, world, keep=9), some_state(world.device)
        for name in ("base-1", "base-2"):
            expected[name] = {own: tensor.to("cpu", copy=True) for own, tensor in state.items()}
            changed.clear()
            checkpoints.save(name, state, Progress(stages={"base": StageProgress(ended=ended)}))
            state["table"] += 1
            changed.set()
            checkpoints.wait()
            state["more"] = torch.randn(50, device=world.device)
    for name, state in expected.items():
        assert_same_state(read_state(tmp_path / name), state)


def test_staging_uses_its_memory_again_and_gives_the_writer_nothing_to_copy():
    staging, tensors = Staging(torch.device("cpu")), list(some_state().values())
    first, second = staging.start(tensors), staging.start(tensors)
    assert [copy.data_ptr() for copy in first] == [copy.data_ptr() for copy in second]
    assert all(copy.untyped_storage().nbytes() == copy.nbytes for copy in second)


def test_one_bad_value_is_found():
    state = some_state()
    assert all_finite(state)
    state["table"][2999, 99] = torch.inf
    assert not all_finite(state)
