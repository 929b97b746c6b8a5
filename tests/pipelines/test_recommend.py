"""Recommendations, against giving `rank` every item as a candidate and filtering in plain Python."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import prepared, small

from quorank.data.errors import QuorankError
from quorank.data.featurizer.ids import as_integers
from quorank.data.featurizer.item_filter import ItemFilter
from quorank.data.synthetic import write_synthetic_log, write_synthetic_traffic
from quorank.modules.settings import AdapterShape
from quorank.pipelines.cli.main import run as quorank
from quorank.pipelines.ranker import Ranker
from quorank.pipelines.recommend import recommend
from quorank.pipelines.serving.export import export
from quorank.pipelines.serving.manifest import ExportManifest
from quorank.pipelines.train import train

ITEMS = list(range(300))
TAGS = [["red"], ["red", "blue"], ["blue", "Green"], [], None]
ATTRIBUTES = [{"item_id": i, "price": None if i % 7 == 0 else i / 4, "tags": TAGS[i % 5]} for i in ITEMS]
HISTORIES = [[3, 15, 27], [], [5], list(range(0, 300, 6)), [999, 12, 12], list(range(297))]
REQUESTS = pa.table({"user_id": [4, 5, 6, 7, 1000, 8], "history": HISTORIES})
BRIEF = {"base.max_steps": 10, "adapter.max_steps": 4, "embedding.kind": "full"}
RETRIEVING = BRIEF | {"data.shared_negatives": 64, "model.encoder": "gru4rec"}


def exported(data, folder, settings, **options):
    train(data.folder, folder / "run", small(settings), 1)
    return export(folder / "run", folder / "model", **options)


def with_adapter(ranker):
    """Give a ranker an adapter that changes the order, whether or not a few steps of training helped."""
    (model,) = ranker.scorer.models
    torch.manual_seed(0)
    model.add_adapter(AdapterShape(dim=8, form="rivals" if model.spec.schema.statistics else "paper"))
    for weight in model.eval().requires_grad_(False).adapter.parameters():
        weight.normal_(0, 0.2)
    # The exported graphs lack it.
    ranker.ranking_scorer = ranker.scorer
    return ranker


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    log = pq.read_table(write_synthetic_log(folder / "source", users=200, items=300, mean_events=10)[0])
    log = log.group_by(["user_id", "item_id"], use_threads=False).aggregate([("timestamp", "min")])
    log = log.rename_columns({"timestamp_min": "timestamp"}).to_pydict()
    pq.write_table(pa.Table.from_pylist(ATTRIBUTES), folder / "items.parquet")
    pq.write_table(REQUESTS, folder / "requests.parquet")
    data = prepared(folder, log | {"categories": [f"c{i % 3}" for i in log["item_id"]]}, items=folder / "items.parquet")
    models = {
        "dot": exported(data, folder / "dot", RETRIEVING),
        "head": exported(data, folder / "head", RETRIEVING | {"model.interaction": "mlp_dot"}),
        "lists": exported(data, folder / "lists", BRIEF),
    }
    rankers = {name: with_adapter(Ranker.load(model)) for name, model in models.items()}
    return SimpleNamespace(folder=folder, log=log, models=models, rankers=rankers, requests=folder / "requests.parquet")


def through_rank(ranker, request, items, top, adapter):
    """Return the best items with their scores, by ranking all of them and then the best hundred again."""

    def best(candidates, adapter, count):
        (row,) = ranker.rank_table(pa.Table.from_pylist([request | {"candidates": candidates}]), adapter).to_pylist()
        return dict(sorted(zip(candidates, row["scores"], strict=True), key=lambda pair: -pair[1])[:count])

    if not items:
        return {}
    if ranker.scorer.spec.retrieves and not ranker.scorer.spec.is_dot:
        user = ranker.user_vectors(pa.Table.from_pylist([request]))["vector"][0].as_py()
        dots = np.array(ranker.item_vectors(items)["vector"].to_pylist()) @ user
        return best([items[index] for index in np.argsort(-dots)[: max(top, 100)]], adapter, top)
    return best(list(best(items, False, max(top, 100))), adapter, top)


def twins_of(ranker):
    """Pair the items that have one vector, as those with no events and the same attributes do."""
    vectors = dict(zip(ITEMS, map(tuple, ranker.item_vectors(ITEMS)["vector"].to_pylist()), strict=True))
    return [(one, other) for one in ITEMS for other in ITEMS if one != other and vectors[one] == vectors[other]]


def assert_same(answer, expected, twins=()):
    """Items whose scores differ by rounding alone may change places, and retrieval may find either of two twins."""
    np.testing.assert_allclose(answer["scores"], list(expected.values()), atol=1e-4)
    assert len(set(answer["ranked"])) == len(expected)
    expected = {other: expected[one] for one, other in twins if one in expected} | expected
    for item, score in zip(answer["ranked"], answer["scores"], strict=True):
        assert score == pytest.approx(expected.get(item, min(expected.values())), abs=1e-4)


def unseen(history, items=ITEMS):
    return [item for item in items if item not in history]


def command(*words):
    out = Path(words[words.index("--out") + 1])
    assert quorank([str(word) for word in words]) == 0
    return pq.read_table(out)


@pytest.mark.parametrize("kind", ["dot", "head", "lists"])
@pytest.mark.parametrize(("top", "adapter"), [(10, False), (10, True), (150, True)])
def test_the_best_unseen_items_are_those_that_rank_finds(shop, monkeypatch, kind, top, adapter):
    monkeypatch.setattr("quorank.pipelines.serving.recommender._SCORED_AT_ONCE", 70)
    ranker = shop.rankers[kind]
    answers, twins = ranker.recommend_table(REQUESTS, top, adapter=adapter), twins_of(ranker)
    assert answers.column_names == ["user_id", "ranked", "scores"] and answers["user_id"] == REQUESTS["user_id"]
    for request, answer in zip(REQUESTS.to_pylist(), answers.to_pylist(), strict=True):
        expected = through_rank(ranker, request, unseen(request["history"]), top, adapter)
        assert_same(answer, expected, twins)
        alone = ranker.recommend(request["history"], top, request["user_id"], adapter=adapter)
        assert_same(alone._asdict(), expected, twins)
        assert not set(answer["ranked"]) & set(request["history"])
    assert answers != ranker.recommend_table(REQUESTS, top, adapter=not adapter)


@pytest.mark.parametrize("kind", ["dot", "head", "lists"])
def test_each_request_has_its_own_lists_within_the_selection(shop, kind):
    ranker, odd = shop.rankers[kind], ITEMS[1::2]
    allow = [[3, 5, 5, 7, 8, 9, 777], None, [], ITEMS, None, [1, 297, 299]]
    exclude = [[9], odd[:120], None, [1, 3, 777], ITEMS, []]
    requests = REQUESTS.append_column("allow", pa.array(allow)).append_column("exclude", pa.array(exclude))
    among = ranker.select_items(ItemFilter(allow=odd, exclude=np.array([299])))
    answers = ranker.recommend_table(requests, 10, among=among, adapter=True).to_pylist()
    for request, answer in zip(requests.to_pylist(), answers, strict=True):
        own = {name: request.pop(name) for name in ("allow", "exclude")}
        items = [item for item in odd[:-1] if own["allow"] is None or item in own["allow"]]
        expected = through_rank(ranker, request, unseen(request["history"] + (own["exclude"] or []), items), 10, True)
        assert_same(answer, expected)
        assert_same(ranker.recommend(request["history"], **own, among=among, adapter=True)._asdict(), expected)
    assert [len(answer["ranked"]) for answer in answers] == [2, 10, 0, 10, 0, 1]


def test_the_manifest_gives_the_defaults_and_the_caller_the_last_word(shop):
    ranker, history = with_adapter(Ranker.load(shop.models["dot"])), HISTORIES[-1]
    for repeats, reorders in [(False, True), (True, False)]:
        ranker.manifest = ranker.manifest.model_copy(update={"repeats": repeats, "adapter_reorders": reorders})
        assert ranker.recommend(history) == ranker.recommend(history, keep_seen=repeats, adapter=reorders)
        assert ranker.recommend(history) != ranker.recommend(history, adapter=not reorders)
        assert [len(ranker.recommend(history, keep_seen=keep).ranked) for keep in (True, False)] == [10, 3]


def test_a_log_gives_the_whole_of_each_users_earlier_events(shop, tmp_path):
    events = {"user_id": [1] * 290 + [2], "item_id": [*range(290), 7], "timestamp": 1_700_000_000 + np.arange(291)}
    pq.write_table(pa.table(events), tmp_path / "events.parquet")
    (tmp_path / "users.csv").write_text("user_id,timestamp,exclude\n1,,299\n1,1700000280,\n3,,\n2,,1|2\n")
    arguments = tmp_path / "users.csv", "--log", tmp_path / "events.parquet", "--top", 300, "--no-adapter"
    answers = command("recommend", shop.models["dot"], *arguments, "--out", tmp_path / "top.parquet").to_pylist()
    for answer, history, barred in zip(
        answers, [ITEMS[:290], ITEMS[:280], [], [7]], [[299], [], [], [1, 2]], strict=True
    ):
        request = {"history": history}
        assert_same(answer, through_rank(shop.rankers["dot"], request, unseen(history + barred), 300, False))
    logged = Ranker.load(shop.models["dot"], log=tmp_path / "events.parquet")
    assert sorted(logged.recommend(None, 50, user=1).ranked) == ITEMS[290:]


@pytest.mark.parametrize(
    ("where", "passes"),
    [
        (["price < 10.25"], lambda row: row["price"] is not None and row["price"] < 10.25),
        (["tags = green"], lambda row: "Green" in (row["tags"] or [])),
        (["Tags in (red, green)", "price >= 70"], lambda row: row["tags"] and (row["price"] or 0) >= 70),
        (["tags != blue"], lambda row: row["tags"] == ["red"]),
    ],
)
def test_conditions_select_items_by_their_attributes(shop, where, passes):
    ranker = shop.rankers["dot"]
    ranked = ranker.recommend([], 300, among=ranker.select_items(ItemFilter(where=where))).ranked
    assert sorted(ranked) == [row["item_id"] for row in ATTRIBUTES if passes(row)]


def test_a_category_from_the_log_selects_too(shop):
    ranker = shop.rankers["lists"]
    ranked = ranker.recommend([], 300, among=ranker.select_items(ItemFilter(where="categories = c1"))).ranked
    assert len(ranked) > 50 and set(ranked) <= {item for item in shop.log["item_id"] if item % 3 == 1}


def test_the_command_takes_filters_from_flags_and_files(shop, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("stock.csv").write_text("id,shops,price\n1,a|b,\n2,b,1\n3,c,1\n200,a,2\n201,b|c,90\n777,a,1\n")
    Path("ids.txt").write_text("1\n2\n3\n777\n")
    Path("nothing.txt").touch()
    pq.write_table(pa.table({"title": ["x", "y"], "item_id": ["2", "4"]}), "ids.parquet")
    Path("requests.csv").write_text("history,allow\n9,\n9,[]\n9,2|200\n")

    def ranked(*flags):
        answers = command("recommend", shop.models["dot"], "requests.csv", "--top", 300, *flags, "--out", "top.parquet")
        return [sorted(items) for items in answers["ranked"].to_pylist()]

    assert ranked("--allow-file", "ids.txt", "--exclude-file", "ids.parquet") == [[1, 3], [], []]
    assert "3 requests into top.parquet. Fallbacks: 1 unknown allowed items, 3 short lists." in capsys.readouterr().out
    assert ranked("--allow", "2,9", "--allow", "8", "--exclude-file", "nothing.txt", "--keep-seen")[0] == [2, 8, 9]
    assert ranked("--attributes", "stock.csv", "--where", "shops in (a, b)") == [[1, 2, 200, 201], [], [2, 200]]
    assert ranked("--attributes", "stock.csv", "--where", "price <= 2", "--exclude", "5")[0] == [2, 3, 4, 6, 8, 200]


def test_a_missing_list_of_allowed_items_stays_missing_in_any_encoding(shop, tmp_path):
    allow = pa.array([None, [], [b"7"]], pa.list_(pa.binary()))
    pq.write_table(pa.table({"history": [[1]] * 3, "allow": allow}), tmp_path / "r.parquet")
    recommend(shop.models["dot"], tmp_path / "r.parquet", tmp_path / "top.parquet", devices=1)
    assert [len(items) for items in pq.read_table(tmp_path / "top.parquet")["ranked"].to_pylist()] == [10, 0, 1]


def test_two_ranks_and_small_parts_write_what_one_call_returns(shop, tmp_path, monkeypatch):
    ranker, item_filter = Ranker.load(shop.models["head"]), ItemFilter(exclude=[1, 777], where=["price > 3"])
    expected = ranker.recommend_table(REQUESTS, 5, among=ranker.select_items(item_filter))
    monkeypatch.setattr("quorank.pipelines.recommend._VALUES_AT_ONCE", 20)
    for devices in (1, 2):
        tally = recommend(
            shop.models["head"], shop.requests, tmp_path / "top.parquet", 5, item_filter=item_filter, devices=devices
        )
        written = pq.read_table(tmp_path / "top.parquet")
        assert (
            tally == +ranker.tally
            and written.drop_columns("scores").to_pylist() == expected.drop_columns("scores").to_pylist()
        )


def test_a_file_of_no_requests_gives_a_file_of_no_rows(shop, tmp_path):
    pq.write_table(REQUESTS[:0], tmp_path / "none.parquet")
    for name in ("recommend", "vectors"):
        assert not len(
            command(name, shop.models["dot"], tmp_path / "none.parquet", "--out", tmp_path / f"{name}.parquet")
        )


def test_threads_share_a_ranker(shop):
    ranker = Ranker.load(shop.models["head"])
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(ranker.recommend, HISTORIES * 4))
    assert answers == [ranker.recommend(history) for history in HISTORIES] * 4


def test_ids_come_back_in_the_logs_type_whatever_the_requests(shop, tmp_path):
    assert {type(item) for history in ([], ["3"], [3]) for item in shop.rankers["dot"].recommend(history).ranked} == {
        int
    }
    data = prepared(tmp_path, shop.log | {"item_id": list(map(str, shop.log["item_id"]))}, split="none")
    ranker = Ranker.load(exported(data, tmp_path, RETRIEVING, index=True))
    assert {type(item) for history in ([], ["3"], [3]) for item in ranker.recommend(history).ranked} == {str}
    assert ranker.manifest.index.queries > 50, "with no validation requests, the training events tune an index"


@pytest.mark.parametrize(
    ("ids", "kind"),
    [(["7", "-3", None], pa.int64()), (["7", str(2**63)], pa.uint64())]
    + [(["7", other], pa.string()) for other in ("007", "0x1f", "+7", "-0", "7.5", "a", str(2**64))],
)
def test_only_plain_integers_become_integers(ids, kind):
    assert as_integers(pa.array(ids)).type == kind


def test_the_vectors_give_the_scores_and_the_similar_items(shop, tmp_path):
    model, ranker = shop.models["dot"], shop.rankers["dot"]
    items = command("vectors", model, "--out", tmp_path / "items.parquet").sort_by("item_id")
    users = command("vectors", model, shop.requests, "--out", tmp_path / "users.parquet")
    assert items["item_id"].to_pylist() == ITEMS and users["user_id"] == REQUESTS["user_id"]
    vectors = np.array(items["vector"].to_pylist())
    scores = [ranker.rank(history, ITEMS, adapter=False).scores for history in HISTORIES]
    np.testing.assert_allclose(np.array(users["vector"].to_pylist()) @ vectors.T, scores, atol=1e-4)

    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)

    def nearest(item, others):
        cosines = {other: vectors[item] @ vectors[other] for other in others if other != item}
        return dict(sorted(cosines.items(), key=lambda pair: -pair[1])[:4])

    every = command("similar", model, "--top", 4, "--out", tmp_path / "similar.parquet").to_pylist()
    assert sorted(row["item_id"] for row in every) == ITEMS
    for row in every[::20]:
        assert_same(row, nearest(row["item_id"], ITEMS))
        assert_same(ranker.similar(row["item_id"], 4)._asdict(), nearest(row["item_id"], ITEMS))
    (tmp_path / "some.csv").write_text("item_id\n777\n5\n")
    arguments = tmp_path / "some.csv", "--top", 4, "--where", "tags = red", "--out", tmp_path / "similar.parquet"
    unknown, known = command("similar", model, *arguments).to_pylist()
    assert unknown["ranked"] == [] and ranker.similar(777) == ([], [])
    assert_same(known, nearest(5, [item for item in ITEMS if item % 5 < 2]))


def test_an_export_with_an_index_reports_its_recall_and_is_checked(shop, tmp_path, capsys, monkeypatch):
    model = tmp_path / "model"
    assert quorank(["export", str(shop.models["dot"].parent / "run"), "--out", str(model), "--index"]) == 0
    report = ExportManifest.read(model).index
    assert min(report.recall.values()) >= 0.95 and f"{report.recall[10]:.3f} of the best 10 " in capsys.readouterr().out
    ranker, without_faiss = Ranker.load(model), Ranker.load(model)
    (model / "index.safetensors").write_bytes((model / "index.safetensors").read_bytes()[:-1] + b"?")
    with pytest.raises(QuorankError, match=r"index\.safetensors is damaged"):
        Ranker.load(model)
    shutil.rmtree(model)
    exact = ranker.recommend_table(REQUESTS, exact=True)
    assert exact == Ranker.load(shop.models["dot"]).recommend_table(REQUESTS)
    pairs = zip(ranker.recommend_table(REQUESTS)["ranked"].to_pylist(), exact["ranked"].to_pylist(), strict=True)
    assert sum(len(set(found) & set(best)) for found, best in pairs) >= 50

    monkeypatch.setattr("quorank.pipelines.serving.index.find_spec", lambda name: None)
    assert without_faiss.recommend_table(REQUESTS, exact=True) == exact
    with pytest.raises(QuorankError, match=r"--exact.*faiss-cpu"):
        without_faiss.recommend([1])


def test_new_and_changed_items_are_recommended_and_filtered_with_or_without_an_index(shop, tmp_path):
    indexed = export(shop.models["dot"].parent / "run", tmp_path / "model", index=True)
    (tmp_path / "new.csv").write_text("item_id,price,tags,categories\n500,1,pink,c1\n501,60,red|blue,c0\n3,2,pink,c2\n")
    ranker, new = Ranker.load(shop.models["dot"], items=tmp_path / "new.csv"), ("--items", tmp_path / "new.csv")
    for model in (shop.models["dot"], indexed):
        words = "recommend", model, shop.requests, *new, "--no-adapter", "--out", tmp_path / "top.parquet"
        for request, answer in zip(REQUESTS.to_pylist(), command(*words, "--top", 302).to_pylist(), strict=True):
            items = unseen(request["history"], [*ITEMS, 500, 501])
            assert_same(answer, through_rank(ranker, request, items, 302, False))
        assert sorted(command(*words, "--where", "tags = pink")["ranked"][1].as_py()) == [3, 500]
    assert len(command("vectors", indexed, *new, "--out", tmp_path / "vectors.parquet")) == 302
    assert len(command("similar", indexed, *new, "--out", tmp_path / "similar.parquet")) == 302
    (tmp_path / "lists.csv").write_text("history,candidates\n1,500|501\n")
    ranked = command("rank", indexed, tmp_path / "lists.csv", *new, "--out", tmp_path / "ranked.parquet")
    assert ranked["scores"][0].as_py() == pytest.approx(ranker.rank([1], [500, 501]).scores, abs=1e-5)


def test_a_model_of_logged_requests_recommends_unless_it_needs_candidate_features(tmp_path, monkeypatch):
    monkeypatch.setattr("quorank.pipelines.serving.recommender._SCORED_AT_ONCE", 50)
    events, shown = write_synthetic_traffic(tmp_path, 60, 120)
    options = {"requests": shown, "group": "request_id", "label": "clicked", "event_features": ["action"]}
    brief = {"base.max_steps": 5, "adapter.max_steps": 1}
    model = exported(prepared(tmp_path / "plain", events, **options), tmp_path / "plain", brief)
    ranker = with_adapter(Ranker.load(model, log=events))
    assert ranker.scorer.spec.schema.statistics is not None
    requests = pa.table({"user_id": [3, 9, 500, 3], "timestamp": [1_702_000_000, None, None, 1_704_000_000]})
    answers = ranker.recommend_table(requests, keep_seen=True, adapter=True).to_pylist()
    assert ranker.tally["requests"] == 4 and not ranker.tally["candidates"]
    for request, answer in zip(requests.to_pylist(), answers, strict=True):
        assert_same(answer, through_rank(ranker, request, ranker.item_ids.to_pylist(), 10, True))
    assert ranker.recommend(None, user=3, allow=[]) == ([], [])

    data = prepared(tmp_path / "priced", events, **options, candidate_features=["price"])
    priced = Ranker.load(exported(data, tmp_path / "priced", brief), log=events)
    with pytest.raises(QuorankError, match="candidate features price"):
        priced.recommend(None, user=3)
    assert len(priced.similar(priced.item_ids[0].as_py()).ranked) == 10


def test_earlier_releases_recommend_and_a_wide_table_is_refused(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "released" / "format-2.zip", tmp_path)
    ranker, request = Ranker.load(tmp_path / "log-model"), pq.read_table(tmp_path / "inputs/lists.parquet")[:1]
    (answer,) = ranker.recommend_table(request, keep_seen=True).to_pylist()
    request = request.drop_columns("candidates").to_pylist()[0]
    assert_same(answer, through_rank(ranker, request, ranker.item_ids.to_pylist(), 10, True))
    with pytest.raises(QuorankError, match="wide table"):
        recommend(tmp_path / "table-model", tmp_path / "inputs/rows.parquet", tmp_path / "top.parquet")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("recommend DOT good.csv --top 0", "from 1 to 10,000"),
        ("similar DOT --top 10001", "from 1 to 10,000"),
        ("recommend DOT users.csv", "no column 'history'.*--log"),
        ("recommend DOT strange.csv", "none of the 60 history items"),
        ("recommend DOT strange-allow.csv", "none of the 60 items in column 'allow'"),
        ("recommend DOT commas.csv", "'exclude' holds the list.*--list-separator"),
        ("recommend DOT good.csv --exclude-file strange-ids.csv", "none of the 60 excluded items in strange-ids.csv"),
        ("recommend DOT good.csv --allow-file absent.csv", "absent.csv"),
        ("recommend DOT good.csv --allow-file commas.csv", "no column 'item_id'"),
        ("recommend DOT good.csv --allow 1 --allow-file good.csv", "not allowed with"),
        ("recommend DOT good.csv --where colour=red", "'colour'.*price, tags, categories.*--attributes"),
        ("recommend DOT good.csv --where tags<3", "must hold numbers"),
        ("recommend DOT good.csv --where price", "one comparison"),
        ("recommend DOT good.csv --where price<0", "no item of the model passes"),
        ("recommend DOT good.csv --attributes users.csv", "are for --where"),
        ("recommend DOT good.csv --group g", "does not take --group"),
        ("similar DOT strange-ids.csv", "none of the 60 items"),
        ("vectors DOT --log good.csv", "also give a file"),
        ("vectors LISTS good.csv", "does not score by a user vector"),
        ("export RUN --index", "not trained with data.shared_negatives"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(shop, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    files = {"good": "history\n1|2\n", "users": "user_id\n1\n", "commas": 'history,exclude\n1,"2,3"\n'}
    files |= {"strange": "history\n" + "x\n" * 60, "strange-ids": "item_id\n" + "x\n" * 60}
    for name, text in (files | {"strange-allow": "history,allow\n" + "1,x\n" * 60}).items():
        Path(f"{name}.csv").write_text(text)
    places = {"DOT": shop.models["dot"], "LISTS": shop.models["lists"], "RUN": shop.models["lists"].parent / "run"}
    assert quorank([str(places.get(word, word)) for word in [*words.split(), "--out", "out.parquet"]]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(message, line) and {path.suffix for path in tmp_path.iterdir()} == {".csv"}


def test_a_mistake_in_python_is_named(shop):
    ranker, other = shop.rankers["dot"], shop.rankers["head"]
    for arguments, message in [
        ({"top": 2.5}, "whole number"),
        ({"exclude": "12"}, "exclude must be a list"),
        ({"allow": 12}, "allow must be a list"),
        ({"among": other.select_items(ItemFilter())}, "this ranker's select_items"),
        ({"among": [1, 2]}, "this ranker's select_items"),
        ({"context": {"device": "phone"}}, "no context column"),
    ]:
        with pytest.raises(QuorankError, match=message):
            ranker.recommend([1], **arguments)
    with pytest.raises(QuorankError, match="'allow' must hold lists"):
        ranker.recommend_table(pa.table({"history": [[1]], "allow": [2]}))


def test_only_an_earlier_output_of_the_same_kind_is_replaced(shop, tmp_path):
    requests = shutil.copy(shop.requests, tmp_path)
    command("vectors", shop.models["dot"], "--out", tmp_path / "vectors.parquet")
    for out in (requests, tmp_path / "vectors.parquet"):
        before = Path(out).read_bytes()
        with pytest.raises(QuorankError, match="not an earlier output of recommend"):
            recommend(shop.models["dot"], requests, out)
        assert Path(out).read_bytes() == before


def test_recommending_ignores_the_candidates_of_a_request_that_was_meant_for_ranking(shop):
    ranker = Ranker.load(shop.models["dot"])
    requests = [{"history": [3, 15], "candidates": candidates} for candidates in (None, [4, 5], [6])]
    assert [own.ranked for own in ranker.recommend_many(requests)] == [ranker.recommend([3, 15]).ranked] * 3
