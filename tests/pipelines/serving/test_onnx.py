import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import prepared, small

from quorank.data.synthetic import write_synthetic_log
from quorank.modules.registry import ENCODERS
from quorank.pipelines.ranker import Ranker
from quorank.pipelines.serving.export import export
from quorank.pipelines.train import train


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
                assert (scores[len(expected) :] == -np.inf).all()
        assert np.allclose(*both) == (ranker.scorer.models[0].adapter is None)
