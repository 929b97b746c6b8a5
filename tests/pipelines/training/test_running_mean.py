import pytest
import torch
from helpers import assert_same_state, last_state, small

from quorank.pipelines.train import train
from quorank.pipelines.training.running_mean import RunningMean


def test_the_model_holds_the_mean_while_the_optimizer_goes_its_own_way():
    weight = torch.nn.Parameter(torch.tensor(0.0))
    mean, expected = RunningMean({"weight": weight}), 0.0
    for step in range(20):
        mean.before_step(step)
        assert weight.item() == step
        weight.data += 1
        mean.after_step(step)
        expected += min(4 / (step + 1), 1) * (step + 1 - expected)
        assert weight.item() == pytest.approx(expected)


def test_a_running_mean_leaves_the_iterates_as_they_would_be_without_it(data, tmp_path):
    short = {"base.max_steps": 12, "adapter.max_epochs": 0}
    train(data.folder, tmp_path / "plain", small(short), 1)
    train(data.folder, tmp_path / "mean", small(short | {"base.running_mean": True}), 1)
    plain, mean = last_state(tmp_path / "plain"), last_state(tmp_path / "mean")
    iterates = {name[5:-8]: tensor for name, tensor in mean.items() if name.endswith(".iterate")}
    assert_same_state(iterates, {name: plain[name] for name in iterates})
    assert any(not torch.equal(mean[name], plain[name]) for name in iterates)
