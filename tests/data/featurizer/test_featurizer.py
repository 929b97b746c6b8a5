"""Requests and logs as people write them, featurised without a model."""

import datetime as dt
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import prepared

from quorank.data.errors import QuorankError
from quorank.data.features.events import cell_keys
from quorank.data.featurizer.event_log import EventLog
from quorank.data.featurizer.featurizer import Featurizer
from quorank.data.featurizer.request_file import RequestFile
from quorank.data.requests import RequestSet
from quorank.data.settings import RequestFormat
from quorank.pipelines.ranker import Ranker
from quorank.pipelines.table_ranker import TableRanker

LOG = "user_id,item_id,timestamp,action,dwell\n" + "".join(
    f"u{n % 10},i{n % 7},{13 + n // 10}/01/2024,{'luxury' if n % 3 else 'budget'},{n}\n" for n in range(100)
)
ROWS = "request,user_id,timestamp,device,item_id,price,badge,clicked\n"
SHOWN = ROWS + "".join(
    f"{n // 2},u{n // 2},01/{20 + n // 2}/2024,{'phone' if n % 2 else ''},i{n % 7},{n},{'ab'[n % 2]},{n % 2}\n"
    for n in range(20)
)
LISTS = "user_id,timestamp,device,candidates,candidate_price,candidate_badge,labels\n"
FEATURES = {"context": ("device",), "event_features": ("action", "dwell"), "candidate_features": ("price", "badge")}
GROUPED = {"group": "request", "label": "clicked"}


def written(path, text):
    path.write_text(text)
    return path


def prepared_shop(folder, log=LOG, shown=SHOWN, **options):
    return prepared(folder, log, requests=written(folder / "shown.csv", shown), split="none", **FEATURES | options)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return prepared_shop(tmp_path_factory.mktemp("shop"), **GROUPED)


def featurizer_of(data):
    return Featurizer(data.schema.model_copy(), data.catalogue, 50, needs_user=False)


def featurised(data, folder, text, log=LOG, labelled=False, **options):
    featurizer = featurizer_of(data)
    options = RequestFormat(log=str(written(folder / "events.csv", log)), **options)
    file = RequestFile(written(folder / "requests.csv", text), data.schema, options)
    file.open_for(featurizer, labelled)
    (table,) = file
    requests = featurizer.rows(table, labelled)[0] if file.as_rows else featurizer.lists(table, labelled)
    featurizer.require_known(featurizer.tally, "the file")
    return requests, featurizer.tally


def indices(requests, scope, name):
    return requests.features[scope][name].values.tolist()


def by_place(requests, _):
    return np.arange(float(requests.labels.size))[:, None]


def without_a_model(kind, featurizer):
    """Each candidate's score is its place among all candidates."""
    ranker = kind.__new__(kind)
    ranker.featurizer = featurizer
    ranker.ranking_scorer = SimpleNamespace(score=by_place, score_all=by_place)
    return ranker


@pytest.mark.parametrize(("column", "time"), [("when", "01/15/2024"), ("timestamp", "")])
def test_requests_without_a_time_are_counted_and_cannot_be_evaluated_with_a_log(data, tmp_path, column, time):
    text = LISTS.replace("timestamp", column) + "".join(f"{user},{time},,i1|i2,1|2,a|b,1|0\n" for user in ("u1", "new"))
    assert featurised(data, tmp_path, text)[1]["unknown times in column 'timestamp'"] == 2
    with pytest.raises(QuorankError, match="2 requests have no time in a column 'timestamp'"):
        featurised(data, tmp_path, text, labelled=True)


def test_requests_and_the_log_each_keep_their_own_spelling_of_dates(data, tmp_path):
    text = LISTS + "u1,01/02/2024,,i1,1,a,1\n"
    assert featurised(data, tmp_path, text)[0].end.tolist() == [0]
    assert featurised(data, tmp_path, text, time_format="%d/%m/%Y")[0].end.tolist() == [10]


def test_unknown_values_are_counted_and_a_column_of_them_is_refused(data, tmp_path):
    row = "u1,01/15/2024,Phone,i1|i2|i3,1|2|3,a||B,1|0|0\n"
    tally = featurised(data, tmp_path, LISTS + row, LOG.replace("luxury", "Luxury"))[1]
    assert [tally[f"unknown values of {name}"] for name in ("device", "badge", "action")] == [1, 1, 2]
    featurised(data, tmp_path, LISTS + row.replace("a||B", "||") * 50)
    with pytest.raises(QuorankError, match="none of the 50 candidate values of badge"):
        featurised(data, tmp_path, LISTS + row.replace("a||B", "A||B") * 25)
    with pytest.raises(QuorankError, match="none of the 50 event values of action in the log"):
        featurised(data, tmp_path, LISTS + row * 25, LOG.replace("luxury", "Luxury"))


def test_a_few_unreadable_times_are_judged_on_the_whole_log_in_its_stored_format(data, tmp_path):
    log = LOG.splitlines()[0] + "\nu1,i1,soon,budget,1\nu1,i1,01/02/2024,budget,1\nu1,i1,02/01/2024,budget,1\n"
    text = LISTS + "u1,01/01/2024,,i1,1,a,1\nu1,01/15/2024,,i1,1,a,1\n"
    assert featurised(data, tmp_path, text, log + "u2,i1,03/01/2024,budget,1\n" * 200)[0].end.tolist() == [0, 1]
    with pytest.raises(QuorankError, match="1 of 3 times that cannot be read"):
        featurised(data, tmp_path, text, log)


def test_a_repeated_item_has_its_first_features_and_its_highest_label(data, tmp_path):
    def rows(*cells):
        return ROWS + "".join(f"1,u1,01/15/2024,,{rest}\n" for rest in cells)

    repeated = rows("i1,1,a,0", "new,2,a,0", "i1,9,b,1", "other,3,a,0")
    merged = featurised(data, tmp_path, repeated, labelled=True)[0]
    plain = featurised(data, tmp_path, rows("i1,1,a,1", "new,2,a,0", "other,3,a,0"), labelled=True)[0]
    assert merged.labels.tolist() == [1, 0, 0]
    for name in ("candidate_price", "candidate_badge"):
        assert indices(merged, "candidate", name) == indices(plain, "candidate", name)

    ranker = without_a_model(TableRanker, featurizer_of(data))
    ranker.featurizer.log = EventLog.read(tmp_path / "events.csv", data.schema)
    header, *lines = (line.split(",") for line in repeated.splitlines())
    table = [dict(zip(header, line, strict=True)) for line in lines]
    assert ranker.score(table).tolist() == [0, 1, 0, 2]

    ranker.featurizer.schema.group = None
    anonymous = pa.Table.from_pylist(table + [row | {"user_id": None} for row in table[:2]])
    assert ranker.featurizer.rows(anonymous)[0].candidates.lengths.tolist() == [3, 1, 1]


def test_an_unlabelled_row_gives_its_request_a_time_and_a_context(data, tmp_path):
    text = ROWS + "1,u1,01/15/2024,phone,i1,1,a,\n1,u1,01/20/2024,,i2,1,a,1\n"
    requests, tally = featurised(data, tmp_path, text, labelled=True)
    assert (requests.end.tolist(), indices(requests, "request", "context_device"), tally["left out"]) == ([2], [1], 1)


def test_a_context_is_the_one_non_empty_value_of_its_request(data, tmp_path):
    stored = RequestSet.from_arrow(pq.read_table(data.folder / "logged"))
    for requests in (stored, featurised(data, tmp_path, SHOWN)[0]):
        assert indices(requests, "request", "context_device") == [1] * 10
    differing = SHOWN.replace(",,", ",desk,")
    with pytest.raises(QuorankError, match=r"'device' differs .* rows 1 and 2"):
        featurised(data, tmp_path, differing)
    with pytest.raises(QuorankError, match="prepare all the files afresh"):
        prepared(tmp_path, LOG, requests=written(tmp_path / "more.csv", differing), append=data.folder)


def test_duplicate_events_are_found_by_value(tmp_path):
    log = LOG + "u1,i3,16/01/2024,luxury,31.00\nu1,i3,16/01/2024,luxury,31.5\n"
    data = prepared_shop(tmp_path, log, **GROUPED)
    assert data.manifest.report.events == len(EventLog.read(tmp_path / "log.csv", data.schema).events) == 101


def test_lists_that_hold_a_null_are_told_apart():
    keys = cell_keys(pa.array([["a", None], ["b", None], ["a", "b"], ["b", "a"], None, []]), "tags")
    assert len(set(keys[:5])) == 5 and keys[4] == keys[5]


@pytest.mark.parametrize("cell", [{"a": 1}, [{"a": 1}], [[1]]])
@pytest.mark.parametrize("column", ["action", "dwell", "item_id"])
def test_a_nested_column_of_a_log_is_named(data, tmp_path, column, cell):
    event = {"user_id": "u1", "item_id": "i1", "timestamp": "13/01/2024", "action": "budget", "dwell": 1}
    pq.write_table(pa.Table.from_pylist([event | {column: cell}]), tmp_path / "log.parquet")
    with pytest.raises(QuorankError, match=f"column '{column}' has type") as error:
        EventLog.read(tmp_path / "log.parquet", data.schema)
    assert "--roles" not in str(error.value)


def test_a_log_is_read_with_the_options_of_prepare(tmp_path):
    header, body = LOG.replace("u1,", "é,").split("\n", 1)
    (tmp_path / "log.dat").write_text(body.replace(",", "~"), "utf-16")
    options = {"columns": tuple(header.split(",")), "separator": "~", "encoding": "utf-16"}
    schema = prepared(tmp_path, tmp_path / "log.dat", **options).schema
    for log in (tmp_path / "log.dat", written(tmp_path / "headed.csv", LOG)):
        for given in (None, RequestFormat(separator=",", columns=("of", "requests"))):
            assert len(EventLog.read(log, schema, given).events) == 100


def test_aligned_lists_keep_their_empty_ends(data, tmp_path):
    lines = ["i1|i2|i3,3|4|,|b|a,1|0|0", "i1,,,1", "i1|i2|,3|4|,a|b|,1|0|"]
    text = LISTS + "".join(f"u1,01/{15 + n}/2024,,{line}\n" for n, line in enumerate(lines))
    requests = featurised(data, tmp_path, text, labelled=True)[0]
    assert indices(requests, "candidate", "candidate_badge") == [0, 2, 1, 0, 1, 2]
    stored = RequestSet.from_arrow(pq.read_table(prepared_shop(tmp_path, shown=text).folder / "logged"))
    assert sorted(indices(stored, "candidate", "candidate_badge")) == [0, 0, 1, 1, 2, 2]
    with pytest.raises(QuorankError, match="row 4: candidate_price and candidates differ in number"):
        featurised(data, tmp_path, text + "u1,01/15/2024,,i1|i2,3,a|b,1|0\n")


def test_a_ranker_takes_numpy_times_and_an_empty_history_and_refuses_what_it_cannot_use(data, tmp_path):
    ranker, offer = without_a_model(Ranker, featurizer_of(data)), {"price": [1], "badge": ["a"]}
    seen = []
    ranker.ranking_scorer.score = lambda requests, _: by_place(seen.append(repr(requests)) or requests, _)
    more = {"candidate_features": offer, "event_features": {"action": ["budget"], "dwell": [1]}}
    then, now = dt.datetime(2024, 1, 13), dt.datetime(2024, 1, 15)
    ranker.rank(["i1"], ["i2"], time=now, history_time=[then], **more)
    for unit in ("D", "s", "ns"):
        for times in (np.array([then], f"datetime64[{unit}]"), [np.datetime64(then, unit)]):
            ranker.rank(["i1"], ["i2"], time=np.datetime64(now, unit), history_time=times, **more)
            assert seen[-1] == seen[0]
    assert ranker.rank([], ["i2"], candidate_features=offer).ranked == ["i2"]
    for scalar in (1, "a", np.float64(1)):
        with pytest.raises(QuorankError, match="candidate_price must be a list"):
            ranker.rank([], ["i2"], candidate_features=offer | {"price": scalar})
    ranker.featurizer.log = EventLog.read(written(tmp_path / "log.csv", LOG), data.schema)
    for extra in (more, {"history_time": [then]}):
        with pytest.raises(QuorankError, match="leave out history_time and event_features"):
            ranker.rank(None, ["i2"], "u1", **extra)
