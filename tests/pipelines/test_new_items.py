import sys

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from helpers import prepared, small

from quorank.data.collate import IdDropout
from quorank.data.errors import QuorankError
from quorank.data.features import text
from quorank.pipelines.ranker import Ranker
from quorank.pipelines.serving.export import export
from quorank.pipelines.train import train

KNOWN, ALL, TASTES = 200, 240, 4
"""An item's taste is its id modulo 4, and each user keeps to one taste."""
NEW = list(range(KNOWN, ALL))
WORDS = [
    ["dog leash", "puppy collar", "dog collar"],
    ["frying pan", "cooking pot", "cooking pan"],
    ["guitar strings", "bass guitar", "electric guitar"],
    ["running shoes", "trail sneakers", "running sneakers"],
]
WHOLE_CATALOGUE = {
    "data.shared_negatives": 64,
    "base.max_epochs": 12,
    "base.patience": 12,
    "base.learning_rate": 0.01,
    "adapter.max_epochs": 0,
}


def noisy(tastes, length=12):
    rng = np.random.default_rng(0)
    return (1000 + rng.normal(size=(TASTES, length))[tastes] + 0.3 * rng.normal(size=(len(tastes), length))).tolist()


def written(path, columns):
    pq.write_table(pa.table(columns), path)
    return path


def log_of(users=300):
    user = np.arange(users * 8) // 8
    item = np.random.default_rng(0).integers(0, KNOWN // TASTES, len(user)) * TASTES + user % TASTES
    return {"user_id": user, "item_id": item, "timestamp": np.arange(len(user))}


def exported(folder, data, settings=WHOLE_CATALOGUE, **options):
    train(data.folder, folder / "run", small(settings), 1)
    return export(folder / "run", folder / "model", **options)


def share_of_own_taste(ranker, histories, candidates):
    ranked = [ranker.rank(history, candidates).ranked[: len(candidates) // TASTES] for history in histories]
    return np.mean(
        [np.array(top) % TASTES == history[0] % TASTES for history, top in zip(histories, ranked, strict=True)]
    )


@pytest.fixture(scope="module")
def items():
    ids = np.arange(ALL)
    tags = [["a", "b", "c"][: i % 3] for i in ids]
    return pa.table(
        {"sku": ids, "emb": noisy(ids % TASTES), "categories": tags, "price": ids % 7 * 1.5, "brand": ids % 5}
    )


@pytest.fixture(scope="module")
def shop(items, tmp_path_factory):
    """The file's last five items have no events."""
    folder = tmp_path_factory.mktemp("shop")
    (listed := folder / "features.yaml").write_text("features:\n- {cross: [brand, {column: price, buckets: 2}]}\n")
    known = written(folder / "known.parquet", items[: KNOWN + 5])
    options = {"item_key": "sku", "item_features": ["emb", "price", "brand:categorical"], "features": listed}
    return exported(folder, prepared(folder, log_of(), items=known, **options), onnx=True)


def test_new_items_are_ranked_by_their_vectors_and_can_be_a_history(shop, items, tmp_path):
    ranker = Ranker.load(shop, items=written(tmp_path / "all.parquet", items))
    assert share_of_own_taste(ranker, [[t, t + 4, t + 8] for t in range(TASTES)], NEW) > 0.9
    assert share_of_own_taste(ranker, [[t + 220, t + 224, t + 228] for t in range(TASTES)], list(range(40))) > 0.9
    assert not ranker.tally["unknown candidates"] and not ranker.tally["unknown history items"]
    assert ranker.changed_items.tolist() == list(range(KNOWN + 6, ALL + 1))
    np.testing.assert_allclose(*(own.rank([1, 5], range(50)).scores for own in (ranker, Ranker.load(shop))), atol=1e-5)


def test_a_new_item_scores_as_one_that_only_the_item_file_had(shop, items, tmp_path):
    twins = items[KNOWN : KNOWN + 5].set_column(0, "sku", pa.array(list("abcde"))).to_pydict()
    twins |= {"emb": list(map(str, twins["emb"])), "categories": ["|".join(tags) for tags in twins["categories"]]}
    pyarrow.csv.write_csv(pa.table(twins), tmp_path / "twins.csv")
    scores = Ranker.load(shop, items=tmp_path / "twins.csv").rank([1, 5], [*NEW[:5], *"abcde"]).scores
    np.testing.assert_allclose(scores[5:], scores[:5], atol=1e-5)


def test_a_row_for_a_known_item_replaces_its_attributes(shop, items, tmp_path):
    moved = items[1:3].set_column(0, "sku", pa.array([0, 2]))
    ranker = Ranker.load(shop, items=written(tmp_path / "moved.parquet", moved))
    before, after = (own.rank([1, 5], [0, 2]).scores for own in (Ranker.load(shop), ranker))
    assert after[0] > before[0] and after[1] == before[1] and ranker.changed_items.tolist() == [1]
    assert not len(Ranker.load(shop, items=written(tmp_path / "none.parquet", items[:0])).changed_items)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda items: items.drop_columns("price"), r"lacks the model's item columns \['price'\]"),
        (lambda items: items.drop_columns("sku"), "no column 'sku'"),
        (lambda items: items.set_column(0, "sku", pa.array([7] * ALL)), "gives item 7 two values"),
        (lambda items: items.set_column(1, "emb", pa.array([[0.5, 1.5]] * ALL)), "bad.parquet: .* must have 12"),
    ],
)
def test_a_bad_item_file_is_refused(shop, items, tmp_path, spoil, message):
    with pytest.raises(QuorankError, match=message):
        Ranker.load(shop, items=written(tmp_path / "bad.parquet", spoil(items)))


def test_training_hides_popular_ids_too_where_items_have_vectors(shop, model):
    for folder, expected in {shop: 0.25, model: 0}.items():
        collator = Ranker.load(folder).scorer.collator
        items = np.flatnonzero(collator.catalogue.counts("item"))
        popularity = collator.of_items(items, IdDropout(key=0, rare=1e-9, history=0)).lookups["popularity"]
        assert (popularity.rows[popularity.inverse] == 0).float().mean() == pytest.approx(expected, abs=0.08)


def test_onnxruntime_projects_vectors_as_the_ranker_does(shop):
    ranker = Ranker.load(shop)
    history, candidates = [1, 5, 9], [0, 1, 2, 202, 999]
    inputs = {"history": history, "candidates": candidates}
    inputs = {name: ranker.featurizer.encoder.items(ids, name).astype(np.int64)[None] for name, ids in inputs.items()}
    (scores,) = onnxruntime.InferenceSession(shop / "model.onnx").run(None, inputs | {"adapter": np.array(True)})
    np.testing.assert_allclose(scores[0], ranker.rank(history, candidates).scores, atol=2e-5)


def test_users_contexts_and_events_have_vectors_too(tmp_path):
    log = log_of()
    wanted = np.random.default_rng(1).integers(0, TASTES, len(log["user_id"]))
    log |= {
        "item_id": log["item_id"] % 40 // TASTES * TASTES + wanted,
        "query": noisy(wanted),
        "mood": noisy(wanted, 3),
    }
    users = written(tmp_path / "users.parquet", {"user_id": range(300), "profile": noisy(np.arange(300) % 2)})
    data = prepared(
        tmp_path, log, users=users, context=["query"], trust_context=["query"], event_features=["mood:vector"]
    )
    assert {f.scope for f in data.schema.features if f.kind == "vector"} == {"user", "request", "event"}
    ranker = Ranker.load(exported(tmp_path, data))
    for taste, query in enumerate([*noisy(np.arange(TASTES)), None]):
        events = {"history_time": [1, 2], "event_features": {"mood": [[1000.5] * 3, None]}}
        ranking = ranker.rank([1, 2], range(8), 3, {"query": query}, time=3, **events)
        assert np.isfinite(ranking.scores).all() and (query is None or ranking.ranked[0] % TASTES == taste)


@pytest.mark.parametrize("interaction", ["auto", "linear"])
def test_the_candidates_of_logged_requests_have_vectors(tmp_path, interaction):
    shown = log_of() | {"request": np.arange(2400) // 4}
    tastes = np.random.default_rng(1).integers(0, TASTES, 2400)
    shown |= {"photo": noisy(tastes), "label": (tastes == 0) * 1}
    ids = np.arange(KNOWN)
    known = written(tmp_path / "items.parquet", {"item_id": ids, "brand": [f"b{i % 5}" for i in ids]})
    options = {"group": "request", "candidate_features": ["photo"], "items": known}
    data = prepared(tmp_path, log_of(), requests=written(tmp_path / "shown.parquet", shown), **options)
    model = exported(tmp_path, data, {"model.interaction": interaction, "base.max_epochs": 12, "adapter.max_epochs": 0})
    ranker = Ranker.load(model, items=written(tmp_path / "new.parquet", {"item_id": NEW[:4], "brand": ["b1"] * 4}))
    photos = {"photo": noisy(np.arange(TASTES))[::-1]}
    assert ranker.rank([1, 2], NEW[:4], 3, candidate_features=photos).ranked[0] == NEW[3]


def test_titles_are_embedded_once_and_place_new_items(tmp_path, monkeypatch):
    ids = np.arange(ALL)
    titles = [WORDS[i % TASTES][i // TASTES % 2 if i < KNOWN else 2] + f" no. {i % 3}" for i in ids]
    items = pa.table({"item_id": ids, "title": [None, " ", *titles[2:]]})
    known, every = written(tmp_path / "known.parquet", items[:KNOWN]), written(tmp_path / "all.parquet", items)
    data = prepared(tmp_path, log_of(), items=known, text=["title"])
    model = exported(tmp_path, data)
    ranker = Ranker.load(model, items=every)
    assert share_of_own_taste(ranker, [[t + 4, t + 8, t + 12] for t in range(TASTES)], NEW) > 0.9

    library = text._load(data.schema.feature("item_title").text_model)
    library.save(str(tmp_path / "copy"), create_model_card=False)
    moved = Ranker.load(model, items=every, text_model=str(tmp_path / "copy"))
    np.testing.assert_allclose(moved.rank([4], NEW).scores, ranker.rank([4], NEW).scores, atol=1e-3)
    library[1].pooling_mode = "cls"
    library.save(str(tmp_path / "other"), create_model_card=False)
    (tmp_path / "empty").mkdir()
    for name, message in {"other": "is not the text model", "empty": "cannot be loaded"}.items():
        with pytest.raises(QuorankError, match=message):
            Ranker.load(model, items=every, text_model=str(tmp_path / name))

    # Only new text needs the library.
    text._load.cache_clear()
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    assert not len(Ranker.load(model, items=known).changed_items)
    again = prepared(tmp_path / "again", None, append=data.folder, items=known)
    assert (again.catalogue.array("item_title.vectors") == data.catalogue.array("item_title.vectors")).all()
    with pytest.raises(QuorankError, match="pip install sentence-transformers"):
        Ranker.load(model, items=every)
    with pytest.raises(QuorankError, match="pip install sentence-transformers"):
        prepared(tmp_path / "bare", log_of(), items=known, text=["title"])
