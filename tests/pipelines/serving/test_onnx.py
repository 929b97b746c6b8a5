from itertools import count

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import prepared, small
from table_helpers import mixed, table_of

from quorank.data.synthetic import write_synthetic_log, write_synthetic_traffic
from quorank.modules.registry import ENCODERS, INTERACTIONS
from quorank.pipelines.ranker import Ranker
from quorank.pipelines.serving.export import export
from quorank.pipelines.serving.graph_scorer import GraphScorer
from quorank.pipelines.settings import settings_from
from quorank.pipelines.table_ranker import TableRanker
from quorank.pipelines.train import train
from quorank.pipelines.training import averaging


@pytest.fixture(scope="module")
def rich_data(tmp_path_factory):
    folder, ids = tmp_path_factory.mktemp("rich"), np.arange(600)
    log = pq.read_table(write_synthetic_log(folder, 150, 600)[0]).to_pydict()
    log |= {
        "hour": np.array(log["timestamp"]) / 3600 % 97,
        "pages": [["a", "b", "c"][: 1 + t // 3600 % 3] for t in log["timestamp"]],
    }
    tags = [[str(i % 150), "x", "y"][: i % 4] for i in ids]
    pq.write_table(
        pa.table({"item_id": ids, "categories": tags, "price": np.where(ids % 7, ids / 3, np.nan)}),
        folder / "items.parquet",
    )
    pq.write_table(pa.table({"user_id": ids, "plan": ids % 3}), folder / "users.parquet")
    return prepared(
        folder, log, items=folder / "items.parquet", users=folder / "users.parquet", context=("hour", "pages")
    )


def padded(rows):
    width = max(map(len, rows))
    return np.array([[*row, *[-1] * (width - len(row))] for row in rows], np.int64).reshape(len(rows), width)


VARIANTS = [
    *({"model.encoder": name} for name in ENCODERS),
    {"embedding.combine": "path", "embedding.partition": "chinese_remainder", "adapter.patches": "generated"},
    {"embedding.combine": "concat", "adapter.max_epochs": 0, "adapter.schedule": "frozen", "base.max_steps": 3},
]


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: str(next(iter(variant.values()))))
def test_onnxruntime_gives_the_rankers_scores_at_any_size(rich_data, tmp_path, variant):
    settings = {"adapter.schedule": "joint", "adapter.max_steps": 3, "adapter.learning_rate": 0.02} | variant
    train(rich_data.folder, tmp_path / "run", small(settings), 1)
    model = export(tmp_path / "run", tmp_path / "model", onnx=True)
    ranker, session = Ranker.load(model), onnxruntime.InferenceSession(model / "model.onnx")
    maps = {path.stem: pq.read_table(path).to_pydict() for path in (model / "catalogue").glob("*.parquet")}

    def indices(field, ids):
        index = dict(zip(maps[field]["id"], maps[field]["index"], strict=True))
        return [index.get(str(name), 0) for name in ids]

    rng = np.random.default_rng(0)
    for sizes in ([(0, 1)], [(1, 4)], [(30, 50), (0, 3), (8, 2), (9, 7), (2, 1)]):
        histories, candidates = ([rng.integers(0, 650, size[part]).tolist() for size in sizes] for part in (0, 1))
        users, hours = rng.integers(0, 700, len(sizes)).tolist(), (100 * rng.random(len(sizes))).tolist()
        hours[0] = [np.nan, 1e9, 3.0][len(sizes) % 3 - sizes[0][0] % 2]
        pages = [["c", "a"][: 1 + place % 2] for place in range(len(sizes))]
        inputs = {
            "history": padded([indices("item", row) for row in histories]),
            "candidates": padded([indices("item", row) for row in candidates]),
            "user": np.array(indices("user", users)),
            "context_hour": np.array(hours),
            "context_pages": padded([indices("context_pages", row) for row in pages]),
        }
        both = []
        for adapter in (True, False):
            both += session.run(None, inputs | {"adapter": np.array(adapter)})
            for row, scores in enumerate(both[-1]):
                context = {"hour": hours[row], "pages": pages[row]}
                expected = ranker.rank(histories[row], candidates[row], users[row], context, adapter).scores
                np.testing.assert_allclose(scores[: len(expected)], expected, atol=2e-5)
                one = ranker.featurize(
                    {"history": histories[row], "candidates": candidates[row], "user_id": users[row]} | context
                )
                in_torch = one.as_given(ranker.scorer.score(one.requests, adapter))[:, 0]
                np.testing.assert_allclose(in_torch, expected, atol=2e-5)
                assert (scores[len(expected) :] == -np.inf).all()
        assert isinstance(ranker.ranking_scorer, GraphScorer)
        assert np.allclose(*both) == (ranker.scorer.models[0].adapter is None)


def with_a_strong_adapter(data, folder, settings):
    """Export a run of a few steps, whose adapter is kept since the two stages are one."""
    brief = {"adapter.schedule": "joint", "adapter.max_steps": 4, "adapter.learning_rate": 0.03}
    quiet = {"trainer.accelerator": "cpu", "trainer.threads": 1, "wandb.mode": "disabled"}
    train(data.folder, folder / "run", settings_from(brief | quiet | settings), 1)
    return export(folder / "run", folder / "model", onnx=True)


def assert_three_ways_agree(ranker, model, requests, inputs):
    """The torch model is the reference for the graph that ranks and for `model.onnx`."""
    session, both = onnxruntime.InferenceSession(model / "model.onnx"), []
    for adapter in (True, False):
        both.append(expected := ranker.scorer.score_all(requests, adapter))
        np.testing.assert_allclose(ranker.ranking_scorer.score_all(requests, adapter), expected, atol=1e-4, rtol=1e-5)
        first, *every = session.run(None, inputs | {"adapter": np.array(adapter)})
        shown = inputs["candidates"] >= 0
        np.testing.assert_allclose(first[shown], expected[:, 0], atol=1e-4, rtol=1e-5)
        assert (first[~shown] == -np.inf).all() and len(every) == (expected.shape[1] > 1)
        for scores in every:
            np.testing.assert_allclose(scores[shown], expected, atol=1e-4, rtol=1e-5)
    assert np.allclose(*both) == (ranker.manifest.spec.adapter is None)


@pytest.fixture(scope="module")
def traffic(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("traffic"), np.random.default_rng(0)
    events, shown = (pq.read_table(path) for path in write_synthetic_traffic(folder, 40, 90))
    events = events.append_column("tags", pa.array([["a", "b"][: n % 3] for n in range(len(events))]))
    request = shown["request_id"].to_numpy()
    more = {
        "seconds": 100 + 30 * rng.random(len(shown)),
        "query": rng.normal(size=(request.max() + 1, 3))[request].tolist(),
        "hour": request % 23 / 2,
        "badges": [["x", "y", "z"][: n % 4] for n in range(len(shown))],
    }
    pq.write_table(pa.table(shown.to_pydict() | more), folder / "shown.parquet")
    pq.write_table(events, folder / "events.parquet")
    users = {"user_id": np.arange(40), "age": np.arange(40) * 1.5, "likes": [["p", "q"][: n % 3] for n in range(40)]}
    pq.write_table(pa.table(users), folder / "users.parquet")
    return folder, prepared(
        folder,
        folder / "events.parquet",
        requests=folder / "shown.parquet",
        users=folder / "users.parquet",
        group="request_id",
        label="clicked,seconds",
        position="position",
        context=("query:vector", "hour:numeric"),
        event_features=("action", "tags:multi"),
        candidate_features=("price", "badges:multi"),
    )


@pytest.mark.parametrize("interaction", sorted(INTERACTIONS.keys() - {"mlp", "mlp_dot"}))
def test_logged_requests_export_with_statistics_rivals_vectors_and_two_labels(traffic, tmp_path, interaction):
    folder, data = traffic
    model = with_a_strong_adapter(data, tmp_path, {"model.interaction": interaction, "data.max_history": 6})
    ranker, rng = Ranker.load(model, log=folder / "events.parquet"), np.random.default_rng(1)
    assert isinstance(ranker.ranking_scorer, GraphScorer)
    assert ranker.manifest.spec.adapter.form == "rivals" and ranker.manifest.spec.schema.statistics
    for sizes in ([1], [30, 2, 7, 7]):
        rows = [
            {
                "user_id": 39 + n,
                "query": rng.normal(size=3).tolist(),
                "hour": float(n),
                "candidates": rng.choice(95, size, replace=False).tolist(),
                "candidate_price": rng.integers(5, 9, size).tolist(),
                "candidate_badges": [["y", "z", "new"][: 1 + k % 3] for k in range(size)],
            }
            for n, size in enumerate(sizes, -len(sizes) // 2)
        ]
        table = pa.Table.from_pylist(rows)
        assert_three_ways_agree(ranker, model, ranker.featurizer.lists(table), ranker.onnx_inputs(table))
        for one, together in zip(ranker.rank_many(rows), ranker.rank_table(table)["scores"].to_pylist(), strict=True):
            np.testing.assert_allclose(one.scores, together, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"table.operations": ["mlp", "pairs", "cross", "self_attention"]},
        {"adapter.summary": "mean", "embedding.threshold": 5},
        {"adapter.schedule": "frozen", "adapter.max_epochs": 0, "base.average": "snapshots", "base.max_epochs": 3},
    ],
    ids=["rivals", "paper", "ensemble"],
)
def test_wide_tables_export(tmp_path, monkeypatch, settings):
    ensemble_wins = count(0, -1)
    monkeypatch.setattr(averaging, "headline", lambda metrics: next(ensemble_wins))
    rows = pa.table(mixed(400))
    model = with_a_strong_adapter(table_of(tmp_path, rows, group="request", label="label,amount"), tmp_path, settings)
    ranker = TableRanker.load(model)
    assert isinstance(ranker.ranking_scorer, GraphScorer)
    assert ranker.manifest.traced == ranker.manifest.spec_key
    assert (len(ranker.manifest.weights) > 1) == ("base.average" in settings)
    for some in (rows[:1], rows[3:22]):
        inputs, places = ranker.onnx_inputs(some)
        assert_three_ways_agree(ranker, model, ranker.featurizer.rows(some)[0], inputs)
    backwards = some.take(np.arange(len(some))[::-1])
    inputs, places = ranker.onnx_inputs(backwards)
    logits = onnxruntime.InferenceSession(model / "model.onnx").run(["scores"], inputs)[0].ravel()[places]
    np.testing.assert_allclose(1 / (1 + np.exp(-logits)), ranker.score(backwards), atol=1e-5)
