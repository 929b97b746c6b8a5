import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import held_out_requests, prepared, small

from quorank.data.errors import QuorankError
from quorank.pipelines.evaluation.evaluate import evaluate
from quorank.pipelines.evaluation.held_out import batched, held_out, scorer_of
from quorank.pipelines.rank import rank
from quorank.pipelines.ranker import Ranker, _best_first
from quorank.pipelines.runs.building import add_adapter, build_model
from quorank.pipelines.runs.checkpoints import load
from quorank.pipelines.runs.run import Run
from quorank.pipelines.runtime.launch import launch
from quorank.pipelines.serving.export import export
from quorank.pipelines.settings import TrainerSettings, settings_from
from quorank.pipelines.train import train


@pytest.fixture(scope="module")
def requests(data):
    return held_out_requests(data)


@pytest.fixture(scope="module")
def ranker(model):
    return Ranker.load(model)


def ranked(model, folder, rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), folder / "requests.parquet")
    tally = rank(model, folder / "requests.parquet", folder / "ranked.parquet", devices=1, **options)
    return pq.read_table(folder / "ranked.parquet").to_pydict(), tally


def scores_in_evaluation(world, folder):
    run = Run.open(folder)
    model = build_model(run, world)
    add_adapter(model, run)
    load(run.best_checkpoint(), model.named_state(), world)
    scorer = scorer_of(run, world, [model])
    return torch.cat(
        [scorer.score_batch(batch)[..., 0] for _, batch in batched(run, scorer, held_out(run, world, "test"))]
    )


def test_a_moved_export_scores_as_evaluation_did_without_the_data_or_torchrec(data, run, model, requests, tmp_path):
    expected = launch("test_rank:scores_in_evaluation", (run,), 1, TrainerSettings(accelerator="cpu"))
    moved = shutil.copytree(model, tmp_path / "moved")
    program = f"""
import json, sys
sys.modules.update(dict.fromkeys(["torchrec", "fbgemm_gpu", "pytorch_lightning", "wandb", "duckdb"]))
from quorank.pipelines.ranker import Ranker, _best_first
ranker = Ranker.load({str(moved)!r})
print(json.dumps([ranker.rank(r["history"], r["candidates"]).scores for r in json.load(sys.stdin)]))
"""
    hidden = [folder.rename(folder.with_suffix(".hidden")) for folder in (data.folder, run, model)]
    try:
        done = subprocess.run(
            [sys.executable, "-c", program], input=json.dumps(requests), capture_output=True, text=True
        )
    finally:
        for folder in hidden:
            folder.rename(folder.with_suffix(""))
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(json.loads(done.stdout), expected, atol=1e-5)


@pytest.mark.parametrize("adapter", [True, False])
def test_evaluate_reports_what_the_ranked_file_shows(run, model, requests, tmp_path, adapter):
    result, _ = ranked(model, tmp_path, requests, adapter=adapter)
    assert result["candidates"] == [request["candidates"] for request in requests]
    for candidates, scores, order in zip(result["candidates"], result["scores"], result["ranked"], strict=True):
        assert order == sorted(candidates, key=lambda item, c=candidates, s=scores: -s[c.index(item)])
    scores = np.array(result["scores"])
    gauc = ((scores[:, :1] > scores[:, 1:]) + 0.5 * (scores[:, :1] == scores[:, 1:])).mean()
    evaluation = evaluate(run, tmp_path / "requests.parquet", 1, report=tmp_path / "report.html")
    assert evaluation.systems["adapted" if adapter else "base"]["gauc"].mean == pytest.approx(gauc, abs=1e-6)


def test_scores_do_not_depend_on_neighbours_or_on_candidate_order(model, ranker, requests, tmp_path):
    rng = np.random.default_rng(0)
    uneven = [request | {"candidates": request["candidates"][: rng.integers(1, 21)]} for request in requests[:60]]
    for request, scores in zip(uneven, ranked(model, tmp_path, uneven)[0]["scores"], strict=True):
        order = rng.permutation(len(scores))
        alone = ranker.rank(request["history"], [request["candidates"][place] for place in order])
        np.testing.assert_allclose(alone.scores, np.array(scores)[order], atol=1e-5)


def test_new_users_new_items_and_empty_lists_are_answered_and_counted(model, requests, tmp_path):
    known = requests[0]["candidates"][:2]
    odd = [
        {"user_id": "new", "history": ["never seen"], "candidates": known},
        {"user_id": "0", "history": [], "candidates": [*known, "new item"]},
        {"user_id": "0", "history": None, "candidates": []},
    ]
    result, tally = ranked(model, tmp_path, [*odd, *requests[:5]])
    assert [len(scores) for scores in result["scores"][:3]] == [2, 3, 0]
    assert all(np.isfinite(scores).all() for scores in result["scores"])
    counted = ["requests", "unknown users", "unknown history items", "unknown candidates", "empty histories"]
    assert [tally[name] for name in counted] == [8, 1, 1, 1, 2]
    np.testing.assert_allclose(result["scores"][3:], ranked(model, tmp_path, requests[:5])[0]["scores"], atol=1e-5)


def test_the_fallbacks_are_trained(ranker, data):
    assert ranker.scorer.models[0].network.no_history.any()
    popular = data.catalogue.counts("item").argmax()
    name = data.catalogue.vocabulary("item").ids[
        int(np.flatnonzero(data.catalogue.vocabulary("item").indices == popular)[0])
    ]
    assert ranker.rank([], ["new", name.as_py()]).ranked == [name.as_py(), "new"]


def test_requests_come_as_csv_or_json_lines_and_ids_return_as_given(model, requests, tmp_path):
    numbers = [{name: [int(item) for item in r[name]] for name in ("history", "candidates")} for r in requests[:9]]
    expected, _ = ranked(model, tmp_path, numbers)
    assert expected["candidates"] == [request["candidates"] for request in numbers]
    files = {
        "a.jsonl": [json.dumps(request) for request in numbers],
        "b.csv": [
            "History;CANDIDATES",
            *("|".join(r["history"]) + ";" + "|".join(r["candidates"]) for r in requests[:9]),
        ],
        "c.csv": ["history,candidates", *(f'"{r["history"]}","{r["candidates"]}"' for r in numbers)],
    }
    for name, lines in files.items():
        (tmp_path / name).write_text("\n".join(lines))
        rank(model, tmp_path / name, tmp_path / "out.parquet", devices=1)
        assert pq.read_table(tmp_path / "out.parquet")["scores"].to_pylist() == expected["scores"]


def test_a_file_of_no_requests_gives_an_empty_ranking(model, tmp_path):
    (tmp_path / "none.csv").write_text("history,candidates\n")
    rank(model, tmp_path / "none.csv", tmp_path / "out.parquet", devices=1)
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == {"candidates": [], "scores": [], "ranked": []}


def test_ids_that_the_model_cannot_know_are_refused(model, requests, tmp_path):
    with pytest.raises(QuorankError, match="knows none of the 100 candidates"):
        ranked(model, tmp_path, [r | {"candidates": [f"sku-{item}" for item in r["candidates"]]} for r in requests[:5]])
    assert [path.name for path in tmp_path.iterdir()] == ["requests.parquet"]


def test_rank_overwrites_nothing_but_its_own_output(model, requests, tmp_path):
    ranked(model, tmp_path, requests[:1])
    with pytest.raises(QuorankError, match="not an earlier ranking"):
        rank(model, tmp_path / "requests.parquet", tmp_path / "requests.parquet", devices=1)


def test_ids_may_come_as_arrays_or_tensors(ranker):
    expected = ranker.rank(["3", "4"], [5, 6, 7]).scores
    for make in (np.array, torch.tensor, lambda ids: list(torch.tensor(ids))):
        assert ranker.rank(make([3, 4]), make([5, 6, 7])).scores == expected
    with pytest.raises(QuorankError, match="is not an id"):
        ranker.rank([object()], [5])


def test_a_loaded_model_outlives_its_folder(model, ranker, tmp_path):
    loaded = Ranker.load(shutil.copytree(model, tmp_path / "model"))
    shutil.rmtree(tmp_path / "model")
    assert loaded.rank([3], [5, 6], user=1) == ranker.rank([3], [5, 6], user=1)


def test_an_empty_request_keeps_its_row_and_a_blank_line_has_none(model, tmp_path):
    (tmp_path / "r.csv").write_text("request,history,candidates\na,1,2|3\nb,,\n,,\n\nc,1,4\n")
    rank(model, tmp_path / "r.csv", tmp_path / "out.parquet", devices=1)
    assert pq.read_table(tmp_path / "out.parquet")["candidates"].to_pylist() == [["2", "3"], None, None, ["4"]]


def test_too_many_candidates_are_refused(ranker):
    with pytest.raises(QuorankError, match="the limit is 100,000"):
        ranker.rank([], range(100_001))


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """sku-A is always followed by sku-B. Trained with the default settings."""
    folder, rng = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    lines = ["user_id,item_id,timestamp"]
    for user in range(150):
        items = [f"sku-{number}" for number in rng.choice(60, 6, replace=False)]
        items[user % 5 : user % 5] = ["sku-A", "sku-B"] * (user % 3 == 0)
        lines += [f"{user},{item},{time}" for time, item in enumerate(items)]
    data = prepared(folder, "\n".join(lines))
    train(data.folder, folder / "run", settings_from({"wandb.mode": "disabled", "trainer.threads": 1}), 1)
    return export(folder / "run", folder / "model")


def test_the_item_that_always_follows_ranks_first(shop):
    candidates = [*(f"sku-{number}" for number in range(10, 30)), "sku-B"]
    assert Ranker.load(shop).rank(["sku-3", "sku-A"], candidates).ranked[0] == "sku-B"


def test_an_id_map_from_another_run_is_refused(model, shop, tmp_path):
    mixed = shutil.copytree(model, tmp_path / "model")
    shutil.copy(shop / "catalogue" / "item.parquet", mixed / "catalogue")
    with pytest.raises(QuorankError, match=r"item\.parquet .* has been replaced"):
        Ranker.load(mixed)


def test_attributes_and_context_rank_items_and_users_that_have_no_events(tmp_path):
    """Each kind of column decides one bit of the item that is picked."""
    rng, items, users = np.random.default_rng(0), np.arange(408), np.arange(802)
    attributes = {
        "item_id": items,
        "brand": np.array(["plain", "fancy"])[items % 2],
        "tags": [["any", f"tag {item // 2 % 2}"] for item in items],
        "price": 100.0 * (items // 4 % 2) + rng.random(408),
    }
    pq.write_table(pa.table(attributes), tmp_path / "items.parquet")
    pq.write_table(
        pa.table({"user_id": users, "age": 20 + 40 * (users % 2) + rng.random(802)}), tmp_path / "users.parquet"
    )
    user = np.repeat(users[:800], 8)
    device, page = rng.integers(0, 2, (2, len(user)))
    log = {
        "user_id": user,
        "item_id": 8 * rng.integers(0, 50, len(user)) + user % 2 + 2 * device + 4 * page,
        "timestamp": np.arange(len(user)),
        "device": np.array(["phone", "desk"])[device],
        "page": [["shop", f"page {number}"] for number in page],
    }
    files = {"items": tmp_path / "items.parquet", "users": tmp_path / "users.parquet"}
    data = prepared(tmp_path, log, **files, context=("device", "page"))
    train(
        data.folder,
        tmp_path / "run",
        small({"base.max_epochs": 5, "adapter.max_epochs": 0, "embedding.threshold": 10}),
        1,
    )
    ranker, new_items = Ranker.load(export(tmp_path / "run", tmp_path / "model")), list(range(400, 408))
    for bits in range(8):
        context = {"device": ["phone", "desk"][bits // 2 % 2], "page": ["shop", f"page {bits // 4}"]}
        assert ranker.rank([], new_items, user=800 + bits % 2, context=context).ranked[0] == 400 + bits


def test_scores_are_the_same_when_the_caches_overflow_and_threads_share_them(data, model, monkeypatch):
    requests = [{k: row[k] for k in ("history", "candidates")} for row in held_out_requests(data)[:60]]
    expected = Ranker.load(model).rank_table(pa.Table.from_pylist(requests))["scores"].to_pylist()
    monkeypatch.setattr("quorank.data.featurizer.remembered._MOST_REMEMBERED", 30)
    for rows in (10, 50):
        monkeypatch.setattr("quorank.pipelines.serving.item_cache._BYTES", rows * 16 * 4)
        ranker = Ranker.load(model)
        # A GPU ranks in this way.
        ranker.ranking_scorer = ranker.scorer
        with ThreadPoolExecutor(4) as pool:
            rankings = list(pool.map(lambda request, ranker=ranker: ranker.rank(**request), 2 * requests))
        for ranking, scores in zip(rankings, 2 * expected, strict=True):
            assert ranking.scores == pytest.approx(scores, abs=1e-5)


def test_the_order_is_that_of_a_stable_sort():
    scores = np.random.default_rng(0).choice(np.float32([-np.inf, -2.5, -1e-40, -0.0, 0, 1e-3, 7]), (50, 40))
    assert (_best_first(scores) == np.argsort(-scores, 1, kind="stable")).all()
