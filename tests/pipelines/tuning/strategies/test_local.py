"""The steps of the local search, with no training."""

import numpy as np
import pytest

from quorank.pipelines.tuning.space import Choice, Range, inside
from quorank.pipelines.tuning.strategies.local import Direction, Observation, next_step, random_point, step_along


def test_local_search_climbs_a_bowl_sooner_than_chance_and_stays_in_the_space():
    space = {f"x{n}": Range(low=1, high=100, log=True) for n in range(6)}
    space |= {"whole": Range(low=1, high=3, integer=True), "kind": Choice(grid=["a", "b", "c"])}

    def score(values):
        return (values["kind"] == "b") - sum(np.log10(values[f"x{n}"] / 25) ** 2 for n in range(6))

    for seed in range(3):
        rng, start = np.random.default_rng(seed), {f"x{n}": 10.0 for n in range(6)} | {"kind": "a"}
        tried = [Observation(start, score(start))]
        for number in range(30):
            values = next_step(tried, space, 100 * seed + number) or random_point(space, rng)
            assert inside(space, values) == values and values.keys() == space.keys()
            tried.append(Observation(values, score(values)))
        drawn = [{f"x{n}": 100 ** rng.random() for n in range(6)} | {"kind": rng.choice([*"abc"])} for _ in range(60)]
        assert max(trial.score for trial in tried) > max(map(score, drawn))


def test_a_direction_moves_the_settings_of_one_purpose_together():
    space = {
        name: Range(low=0.01, high=100, log=True) for name in ("base.learning_rate", "embedding.damping", "table.l2")
    }
    space |= {"table.dim": Choice(grid=["32", "8", "16"]), "table.operations": Choice(grid=["mlp", "cross"])}
    start = dict(zip(space, [1, 1, 1, "16", "mlp"], strict=True))
    assert list(step_along(start, space, Direction(1, 0, 1), 0.25).values()) == pytest.approx([10, 0.1, 1, "32", "mlp"])
    won = [Observation(start, 0.5), Observation(start | {"table.l2": 10}, 0.6)]
    assert next_step(won, space, 0) == pytest.approx(start | {"table.l2": 10**1.6})


def test_a_stalled_local_search_shares_its_trials_with_a_global_one():
    space = {"x": Range(low=0, high=1)}
    tried = [Observation({"x": number / 20}, -number) for number in range(10)]
    assert [count for count in range(1, 11) if next_step(tried[:count], space, 0) is None] == [7, 9]


def test_local_search_wastes_no_trial_on_settings_that_a_linear_model_ignores():
    space = {"table.model": Choice(grid=["linear", "dsn"]), "table.dim": Choice(grid=["8", "16"])}
    parent = Observation({"table.model": "linear", "table.dim": "8"}, None)
    assert {next_step([parent], space, seed)["table.model"] for seed in range(10)} == {"dsn"}
