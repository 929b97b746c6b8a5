"""`compare` against oracles that use only `rank`, `recommend`, SciPy and plain Python."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from helpers import held_out_requests, prepared, small
from priced_lists import prepared_traffic, traffic
from scipy import stats
from table_helpers import mixed, table_of, without

from quorank.data.errors import QuorankError
from quorank.data.settings import RequestFormat
from quorank.data.synthetic import write_synthetic_log
from quorank.pipelines.cli.main import run as quorank
from quorank.pipelines.compare import compare
from quorank.pipelines.comparison.contender import Contender
from quorank.pipelines.evaluation.evaluate import evaluate
from quorank.pipelines.ranker import Ranker
from quorank.pipelines.serving.export import export
from quorank.pipelines.serving.manifest import TrainedOn
from quorank.pipelines.settings import settings_from
from quorank.pipelines.table_ranker import TableRanker
from quorank.pipelines.train import train

BRIEF = {"base.max_epochs": 1, "adapter.max_epochs": 0}
TABLE = {"base.max_epochs": 1, "trainer.threads": 1, "wandb.mode": "disabled"}


def exported(data, folder, settings):
    train(data.folder, folder / "run", settings, 1)
    return export(folder / "run", folder / "model")


def written(path, rows):
    pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), path)
    return path


def means(scores, system):
    return {name: estimate.mean for name, estimate in scores.systems[system].items()}


def leak_notes(result):
    """Where each user's last event is held out, the last note says so."""
    *notes, last = result.notes
    assert "later than a given test event" in last
    return notes


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    """Two models of the catalogue. The second day brings items and users that the first model lacks."""
    folder = tmp_path_factory.mktemp("days")
    log = pq.read_table(write_synthetic_log(folder, 300, 200, mean_events=12)[0])
    late = pc.greater(log["timestamp"], int(np.quantile(log["timestamp"], 0.7)))
    renamed = pc.if_else(pc.and_(late, pc.equal(pc.bit_wise_and(log["item_id"], 7), 0)), 1000, 0)
    log = log.set_column(1, "item_id", pc.add(log["item_id"], renamed))
    first = prepared(folder / "1", log.filter(pc.invert(late)).to_pydict())
    second = prepared(folder / "2", log.filter(late).to_pydict(), append=first.folder)
    settings = small(BRIEF | {"data.shared_negatives": 32})
    old, new = exported(first, folder / "1", settings), exported(second, folder / "2", settings)
    return SimpleNamespace(log=log, first=first, second=second, old=old, new=new)


@pytest.fixture(scope="module")
def result(days):
    return compare(days.old, days.new, days.second.folder)


def test_a_model_does_not_differ_from_itself(run, model, data, tmp_path):
    same = compare(run, model, data.folder, require=["gauc >= 0", "gauc <= 0"], report=tmp_path / "page.html")
    for scores in (same, *(own for slices in same.slices.values() for own in slices.values())):
        assert all(estimate.mean == 0 and not estimate.margin for estimate in scores.systems["difference"].values())
    assert same.passed and leak_notes(same) == [] and [top.mean for top in same.top.values()] == [1, 1]
    assert same.old.bytes == same.new.bytes and same.old.latency_ms > 0
    evaluated = evaluate(run, devices=1, report=tmp_path / "report.html")
    assert means(same, "new") == pytest.approx(means(evaluated, "adapted"), abs=1e-6)


def test_differences_and_intervals_are_those_of_ranks_scores_and_scipy(days, result):
    requests = held_out_requests(days.second)
    known = set(days.first.catalogue.vocabulary("item").ids.to_pylist())
    assert any(item not in known for request in requests for item in request["candidates"])
    gaucs, firsts, overlaps = [], [], []
    old, new = (Ranker.load(model).rank_table(pa.Table.from_pylist(requests)) for model in (days.old, days.new))
    for request, *ranked in zip(requests, old.to_pylist(), new.to_pylist(), strict=True):
        positive = np.array(request["labels"]) > 0
        pairs = [np.array(own["scores"])[positive] - np.array(own["scores"])[~positive] for own in ranked]
        gaucs.append([np.mean((1 + np.sign(own)) / 2) for own in pairs])
        before, now = (own["ranked"][: (len(positive) + 1) // 2] for own in ranked)
        firsts.append(before[0] == now[0])
        overlaps.append(len({*before} & {*now}) / len(before))
    before, now = np.array(gaucs).T
    error = stats.sem(now - before)
    assert result.requests == len(requests) and not result.trained_on and leak_notes(result) == []
    assert result.systems["old"]["gauc"].mean == pytest.approx(before.mean(), abs=5e-4)
    difference = result.systems["difference"]["gauc"]
    assert difference.mean == pytest.approx((now - before).mean(), abs=5e-4) and difference.mean != 0
    assert difference.margin == pytest.approx(stats.norm.ppf(0.975) * error, rel=0.01)
    assert result.top["first"].mean == pytest.approx(np.mean(firsts), abs=0.01)
    assert result.top["overlap"].mean == pytest.approx(np.mean(overlaps), abs=0.01)
    assert sum(scores.requests for scores in result.slices["item"].values()) == len(requests)
    assert result.slices["item"]["new"].requests > result.slices["item"]["known"].requests / 20


def test_the_catalogues_figures_are_those_of_recommend(days, result):
    requests = held_out_requests(days.second)
    table = pa.Table.from_pylist(requests).select(["history"])
    old, new = (Ranker.load(model).recommend_table(table)["ranked"].to_pylist() for model in (days.old, days.new))
    wanted = [int(request["candidates"][request["labels"].index(1)]) for request in requests]
    for system, lists in (("old", old), ("new", new)):
        hits = np.mean([item in own for item, own in zip(wanted, lists, strict=True)])
        assert result.catalogue.systems[system]["hr@10"].mean == pytest.approx(hits, abs=0.005)
    kept = np.mean([len({*before} & {*now}) / 10 for before, now in zip(old, new, strict=True)])
    assert result.catalogue.top["overlap"].mean == pytest.approx(kept, abs=0.005)


def test_a_file_gives_what_the_split_gives_and_can_be_sliced(days, result, tmp_path):
    requests = [own | {"shop": f"<b>{n % 2}"} for n, own in enumerate(held_out_requests(days.second))]
    of_file = compare(days.old, days.new, requests=written(tmp_path / "r.parquet", requests), by="shop")
    assert means(of_file, "difference") == pytest.approx(means(result, "difference"), abs=1e-3)
    assert means(of_file.catalogue, "old") == pytest.approx(means(result.catalogue, "old"), abs=1e-3)
    assert of_file.slices["shop"]["<b>1"].requests == len(requests) // 2
    assert "could not be checked" in of_file.notes[0] and "'timestamp'" in of_file.notes[0]
    page = (days.new.parent / "model-comparison.html").read_text()
    assert "shop=&lt;b&gt;1" in page and "<b>1" not in page


def test_data_that_numbers_its_ids_in_another_way_is_translated(days, tmp_path):
    afresh = prepared(tmp_path, days.log.to_pydict())
    assert not np.array_equal(*(d.catalogue.vocabulary("item").indices for d in (afresh, days.second)))
    of_split = compare(days.old, days.old, afresh.folder)
    of_file = compare(days.old, days.old, requests=written(tmp_path / "r.parquet", held_out_requests(afresh)))
    assert of_split.requests == of_file.requests
    assert means(of_split, "old") == pytest.approx(means(of_file, "old"), abs=1e-3)


def test_requests_that_a_model_has_trained_on_are_left_out_or_refused(days, tmp_path):
    rows = pq.read_table(days.second.folder / "log.parquet").to_pylist()
    learned = {(row["user"], row["time"]) for row in rows if row["split"] == 0}
    tests = [row for row in pq.read_table(days.first.folder / "log.parquet").to_pylist() if row["split"] == 2]
    expected = sum((row["user"], row["time"]) in learned for row in tests)
    earlier = compare(days.old, days.new, days.first.folder)
    assert 0 < expected == earlier.trained_on and earlier.requests == len(tests) - expected
    assert "has trained on" in earlier.notes[0]

    everything = prepared(tmp_path, None, append=days.second.folder, split="none")
    final = exported(everything, tmp_path, small(BRIEF))
    with pytest.raises(QuorankError, match=r"model has trained on 100\.0% of the rows"):
        compare(days.new, final, days.second.folder)
    shutil.rmtree(everything.folder)
    assert "was not found" in compare(days.new, final, days.second.folder).notes[0]


def test_the_exit_status_tells_a_failed_condition_from_a_mistake(days, result, capsys):
    def status(*conditions):
        flags = [word for condition in conditions for word in ("--require", condition)]
        return quorank(["compare", str(days.old), str(days.new), "--data", str(days.second.folder), "--json", *flags])

    gauc = result.systems["difference"]["gauc"]
    assert status(f"gauc.high > {gauc.mean}", "item=new:ndcg.new > 0", "catalogue.top.overlap < 1", "size.ratio<9") == 0
    assert json.loads(capsys.readouterr().out)["passed"]
    assert status(f"gauc.low >= {gauc.mean}", "latency.ratio > 0") == 3
    printed = capsys.readouterr()
    assert [verdict["holds"] for verdict in json.loads(printed.out)["conditions"]] == [False, True]
    assert "fails" in printed.err
    mistakes = {"guac >= 0": "did you mean gauc", "auc > 0": "no figure", "gauc": "quotes", "item=nwe:mrr > 0": "=new:"}
    for condition, message in mistakes.items():
        assert status(condition) == 2
        assert message in capsys.readouterr().err


def test_logged_requests_are_judged_alike_from_data_and_from_files(tmp_path):
    events, shown = traffic(120)
    cut = int(np.quantile(shown["timestamp"], 0.6))
    early, late = (
        [t.filter(side(t["timestamp"], cut)) for t in (events, shown)] for side in (pc.less, pc.greater_equal)
    )
    badges = pc.if_else(pc.greater(late[1]["item_id"], 70), "new badge", late[1]["badge"])
    late[1] = late[1].set_column(late[1].column_names.index("badge"), "badge", badges)
    first = prepared_traffic(tmp_path / "1", *early)
    test_from = int(np.quantile(shown["timestamp"], 0.8))
    cutoffs = {"validation_from": str(test_from - 500), "test_from": str(test_from)}
    second = prepared_traffic(tmp_path / "2", *late, append=first.folder, **cutoffs)
    old, new = (exported(data, data.folder.parent, small(BRIEF)) for data in (first, second))
    options, shown = (
        RequestFormat(log=str(written(tmp_path / "log.parquet", events))),
        pa.concat_tables([early[1], late[1]]),
    )
    tests = written(tmp_path / "test.parquet", shown.filter(pc.greater_equal(shown["timestamp"], test_from)))
    of_split, of_file = compare(old, new, second.folder), compare(old, new, requests=tests, options=options)
    assert of_split.requests == of_file.requests and not of_file.notes and "log_loss" in of_split.metrics
    for system in ("old", "new"):
        assert means(of_split, system) == pytest.approx(means(of_file, system), abs=2e-3)
    with pytest.raises(QuorankError, match="has trained on"):
        compare(old, new, requests=tmp_path / "1" / "shown.parquet", options=options)
    with pytest.raises(QuorankError, match="does not encode its feature"):
        compare(old, new, prepared_traffic(tmp_path / "afresh", events, shown).folder)

    plain = exported(prepared(tmp_path / "plain", early[0].to_pydict()), tmp_path / "plain", small(BRIEF))
    by_order = compare(plain, new, second.folder)
    assert "log_loss" not in by_order.metrics and by_order.systems["new"]["gauc"] == of_split.systems["new"]["gauc"]
    of_file = compare(plain, new, requests=tests, options=options)
    assert of_file.systems["new"]["gauc"].mean == pytest.approx(by_order.systems["new"]["gauc"].mean, abs=2e-3)


def test_tables_with_their_own_buckets_are_paired_by_row(tmp_path, days):
    rows = pa.table(without(mixed(3000), "amount", "request", "row_id") | {"timestamp": np.arange(3000)})
    rows = rows.set_column(1, "shop", [[*rows["shop"].to_pylist()[:-30], *["Just opened"] * 30]])
    (tmp_path / "list.yaml").write_text("features:\n- {statistic: count, by: shop, window: 50, buckets: 8}\n")
    first = table_of(tmp_path / "1", rows[:1000], features=tmp_path / "list.yaml")
    second = table_of(tmp_path / "2", rows[1000:], append=first.folder)
    old, new = (exported(data, data.folder.parent, settings_from(TABLE)) for data in (first, second))
    result = compare(old, new, second.folder)
    tests = rows[-result.requests :]
    labels, (before, now) = (
        np.asarray(tests["label"]),
        (TableRanker.load(m).score(rows)[-len(tests) :] for m in (old, new)),
    )
    assert result.slices["categories"]["new"].requests == 30

    def auc(scores, chosen):
        own, positive = scores[chosen], labels[chosen] > 0
        return stats.mannwhitneyu(own[positive], own[~positive]).statistic / (positive.sum() * (~positive).sum())

    difference, every = result.systems["difference"]["auc"], np.arange(len(tests))
    assert difference.mean == pytest.approx(auc(now, every) - auc(before, every), abs=1e-4)
    draws = np.random.default_rng(0).integers(0, len(tests), (400, len(tests)))
    spread = np.std([auc(now, chosen) - auc(before, chosen) for chosen in draws])
    assert difference.margin == pytest.approx(1.96 * spread, rel=0.15)
    best = [set(np.argsort(-scores)[: len(tests) // 10]) for scores in (before, now)]
    assert result.top["overlap"].mean == pytest.approx(len(best[0] & best[1]) / len(best[0]))

    with_training = written(tmp_path / "some.parquet", pa.concat_tables([rows[:200], tests]))
    of_file = compare(old, new, requests=with_training)
    assert of_file.trained_on == pytest.approx(200, abs=12) and "has trained on" in of_file.notes[0]
    with pytest.raises(QuorankError, match="has trained on 100"):
        compare(old, new, first.folder)
    with pytest.raises(QuorankError, match="compare models of one kind"):
        compare(old, days.new, second.folder)


def test_an_interval_of_a_few_requests_decides_nothing(days, tmp_path):
    requests = held_out_requests(days.second)
    unranked = [own | {"labels": [0] * len(own["labels"])} for own in requests[29:]]
    few = written(tmp_path / "r.parquet", requests[:29] + unranked)
    with pytest.raises(QuorankError, match="gauc is over fewer than 30 requests"):
        compare(days.old, days.old, requests=few, require=["gauc.high >= 0"])


def test_models_of_opposite_classes_are_refused(tmp_path):
    rows = without(mixed(300), "amount", "request", "row_id")
    usual, same, opposite = (table_of(tmp_path / f"{word}", rows, positive=word) for word in (None, "1", "0"))
    model = exported(usual, tmp_path, settings_from(TABLE))
    assert compare(model, model, same.folder).systems["new"]["auc"].mean > 0
    with pytest.raises(QuorankError, match="with the positive '0'"):
        compare(model, model, opposite.folder)


def test_an_export_whose_data_is_gone_is_covered_by_the_data_that_was_appended_to_it(days, tmp_path):
    later = pc.max(days.log["timestamp"]).as_py() + 1
    rows = [own | {"timestamp": later} for own in held_out_requests(days.second)]
    old = shutil.copytree(days.old, tmp_path / "old")
    days.first.folder.rename(tmp_path / "hidden")
    try:
        assert not compare(old, days.new, requests=written(tmp_path / "r.parquet", rows)).notes
        assert "was not found" in compare(old, old, requests=tmp_path / "r.parquet").notes[0]
    finally:
        (tmp_path / "hidden").rename(days.first.folder)


def test_an_export_does_not_tell_where_its_data_lies_and_finds_it_once_both_have_moved(days, tmp_path):
    assert str(days.new.parent) not in (days.new / "model.json").read_text()
    assert TrainedOn.of(Path("/home/ann/acme/data"), "", Path("/srv/model")).data == Path("data")
    moved = shutil.copytree(days.new.parent, tmp_path / "moved")
    (tmp_path / "moved" / "served").mkdir()
    model = (moved / "model").rename(moved / "served" / "model")
    assert Contender(model, "cpu", False).training_data.folder == moved / "data"
