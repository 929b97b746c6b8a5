"""The server over real HTTP, against the Python classes and `rank`."""

import asyncio
import itertools
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from clients import answer, at_once, call, connect, under_load
from helpers import held_out_requests, small, wait_until
from priced_lists import as_lists, prepared_traffic, traffic
from prometheus_client.parser import text_string_to_metric_families
from table_helpers import table_of

from quorank.data.errors import QuorankError
from quorank.pipelines.cli.main import run as quorank
from quorank.pipelines.ranker import Ranker
from quorank.pipelines.serve import serve
from quorank.pipelines.server.batching import Batcher
from quorank.pipelines.server.served_model import ServedModel
from quorank.pipelines.server.settings import ServerSettings
from quorank.pipelines.serving.export import export
from quorank.pipelines.serving.stored_model import read_weights
from quorank.pipelines.settings import settings_from
from quorank.pipelines.table_ranker import TableRanker
from quorank.pipelines.train import train

BRIEF = {"base.max_steps": 4, "adapter.max_steps": 2}
REQUEST = {"history": [1, 2], "candidates": [3, 4]}
TOKEN = "a-token-of-the-tests"


def serving(model, **settings):
    return serve(model, ServerSettings(port=0, **{name: str(value) for name, value in settings.items()}))


def metrics_of(url):
    families = text_string_to_metric_families(answer(url, "/metrics"))
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


@pytest.fixture(scope="module")
def url(model):
    with serving(model) as server:
        yield server.url


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A model with history statistics, which knows the events before the time 7000."""
    folder, (events, shown) = tmp_path_factory.mktemp("shop"), traffic(150)
    early = pc.field("timestamp") < 7000
    data = prepared_traffic(folder, events.filter(early), shown.filter(early))
    train(data.folder, folder / "run", small(BRIEF), 1)
    pq.write_table(events, folder / "whole.parquet")
    lists = as_lists(events, shown.filter(~early))[:40]
    requests = [{name: value for name, value in one.items() if "history" not in name} for one in lists]
    model, later = export(folder / "run", folder / "model"), events.filter(~early).to_pylist()
    return SimpleNamespace(folder=folder, model=model, later=later, lists=lists, requests=requests)


@pytest.fixture
def log(shop, tmp_path):
    return shutil.copy(shop.folder / "events.parquet", tmp_path)


def test_requests_that_wait_together_get_their_own_scores_and_errors(url, model, data):
    ranker, requests = Ranker.load(model), held_out_requests(data)[:60]
    for number, request in enumerate(requests):
        request["candidates"] = [*request["candidates"][: number % 21], *(["new", 7, "7"] if number % 5 == 0 else [])]
        request["adapter"] = number % 3 > 0
    requests[7] |= {"history_time": [1]} | REQUEST
    requests[9] |= {"blend": {"no such label": 1}}
    requests[11]["candidates"] = list(range(3000))
    for number, (request, (status, body)) in enumerate(zip(requests, at_once(url, "/rank", requests), strict=True)):
        if number in (7, 9):
            assert status == 422 and ("history_time" if number == 7 else "blend") in body["error"]
            continue
        expected = ranker.rank(request["history"], request["candidates"], request["user_id"], None, request["adapter"])
        assert status == 200 and body.keys() == {"scores", "ranked"}
        np.testing.assert_allclose(body["scores"], expected.scores, atol=1e-5)
        best = sorted(zip(body["scores"], request["candidates"], strict=True), key=lambda pair: -pair[0])
        assert body["ranked"] == [item for _, item in best]
    metrics = metrics_of(url)
    assert metrics["quorank_requests_total", "/rank", "422"] >= 2 and metrics["quorank_waiting_requests",] == 0
    assert metrics["quorank_scored_total", "unknown candidates"] >= 12


@pytest.mark.parametrize("brief", [False, True])
def test_a_batcher_joins_what_waits_within_its_room_and_a_failure_stays_with_its_item(brief):
    calls = []

    def work(items):
        calls.append(list(items))
        return [1 / item for item in items]

    async def scenario():
        batcher = Batcher(work, 30, threads, brief=brief)
        jobs = [(1, 10, "a"), (2, 10, "b"), (0, 10, "a"), (4, 20, "a"), (5, 10, "a"), (8, 10, "a")]
        return await asyncio.gather(*(batcher(*job) for job in jobs), return_exceptions=True)

    with ThreadPoolExecutor(2) as threads:
        results = asyncio.run(scenario())
    assert isinstance(results.pop(2), ZeroDivisionError) and results == [1, 0.5, 0.25, 0.2, 0.125]
    assert calls == [[1, 0, 5], [1], [0], [5], [2], [4], [8]]


def test_brief_batches_go_to_the_free_threads_and_the_rest_are_done_in_the_loop():
    in_the_loop = threading.Event()

    def work(items):
        if threading.current_thread() is threading.main_thread():
            in_the_loop.set()
        assert in_the_loop.wait(10)
        return [threading.current_thread() is threading.main_thread()] * len(items)

    async def scenario():
        batcher = Batcher(work, 4, threads, at_once=2, brief=True)
        return await asyncio.gather(*(batcher(item, 1) for item in range(12)))

    with ThreadPoolExecutor(2) as threads:
        assert asyncio.run(scenario()) == [False] * 8 + [True] * 4


def test_recommendations_are_the_rankers(url, model):
    ranker = Ranker.load(model)
    choices = [{}, {"top": 3}, {"allow": [5, 6, "7"], "exclude": [6]}, {"keep_seen": True, "adapter": False}, {}]
    bodies = [{"history": [number, 2, 3]} | own for number, own in enumerate(choices)]
    for body, (status, found) in zip(bodies, at_once(url, "/recommend", bodies), strict=True):
        expected = ranker.recommend(**body)
        assert status == 200 and found["ranked"] == expected.ranked
        np.testing.assert_allclose(found["scores"], expected.scores, atol=1e-5)


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("/rank", b"{", 400, "JSON"),
        ("/rank", b"[" * 100_000, 400, "JSON"),
        ("/rank", b"[]", 422, "the body"),
        ("/rank", {"history": []}, 422, "candidates"),
        ("/rank", {"candidates": [1]}, 422, "history"),
        ("/rank", REQUEST | {"candidates": "1|2"}, 422, "candidates"),
        ("/rank", REQUEST | {"candidates": [1, 2.5]}, 422, "candidates[1]"),
        ("/rank", REQUEST | {"history": [True]}, 422, "history[0]"),
        ("/rank", REQUEST | {"history": ["x" * 1025]}, 422, "1,024"),
        ("/rank", REQUEST | {"candidates": [1] * 10_001}, 422, "candidates: List should have at most 10000"),
        ("/rank", REQUEST | {"user": 1}, 422, "did you mean user_id"),
        ("/rank", REQUEST | {"adapter": "no"}, 422, "adapter"),
        ("/rank", REQUEST | {"blend": {"label": 1e300}}, 422, "blend.label"),
        ("/rank", REQUEST | {"history_time": [1, 2], "timestamp": "soon"}, 422, "timestamp"),
        ("/rank", b" " * (4 * 2**20 + 1), 413, "bytes"),
        ("/rank", itertools.repeat(b" " * 2**20, 5), 413, "bytes"),
        ("/rank", None, 405, "POST /rank"),
        ("/recommend", {"history": [], "top": 0}, 422, "top"),
        ("/events", {"events": []}, 404, "--log"),
        ("/nowhere", None, 404, "POST /rank"),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, str | int) else "",
)
def test_bad_input_is_refused_by_name(url, path, body, status, named):
    response = call(url, path, body)
    assert response.status == status and named in response.body["error"]
    assert len(answer(url, "/rank", REQUEST)["scores"]) == 2


def test_a_full_queue_and_a_body_that_never_comes_are_refused(url, monkeypatch):
    monkeypatch.setattr("quorank.pipelines.server.app.MAX_WAITING", 1)
    monkeypatch.setattr("quorank.pipelines.server.app.MAX_BODY_SECONDS", 1)
    with closing(connect(url)) as slow:
        slow.request("POST", "/rank", "{", {"content-length": "9"})
        wait_until(lambda: metrics_of(url)["quorank_waiting_requests",] == 1, 10)
        refused = call(url, "/rank", REQUEST)
        assert refused.status == 429 and refused.headers["retry-after"]
        assert slow.getresponse().status == 408
    answer(url, "/rank", REQUEST)


def test_headers_that_do_not_end_are_cut_off_and_long_bodies_are_not(url):
    with closing(connect(url)) as connection, suppress(ConnectionError):
        connection.connect()
        connection.sock.settimeout(10)
        connection.sock.sendall(b"GET /health HTTP/1.1\r\nhost: here\r\ncookie: " + b"a" * 100_000)
        assert b"the headers have over" in connection.sock.recv(1000)
    answer(url, "/rank", REQUEST | {"history": list(range(100_000))}, {"cookie": "a" * 60_000})


def test_any_address_but_loopback_needs_a_token_before_anything_is_bound(model, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("QUORANK_TOKEN", raising=False)
    monkeypatch.setattr(socket.socket, "bind", lambda *_: pytest.fail("it must refuse before it binds"))
    assert ServerSettings().host == "127.0.0.1"
    for host in ("0.0.0.0", "::", "192.0.2.1", "some.name.invalid"):
        assert quorank(["serve", str(model), "--host", host]) == 2
        assert "needs a token" in capsys.readouterr().err
    (tmp_path / "token").write_text("\n")
    with pytest.raises(QuorankError, match="at least 16"):
        ServerSettings(host="0.0.0.0", token_file=tmp_path / "token").token()
    monkeypatch.setenv("QUORANK_TOKEN", TOKEN)
    assert ServerSettings(host="0.0.0.0").token() == TOKEN.encode()


def test_a_token_guards_all_but_the_probe_and_without_one_no_web_page_is_answered(url, model, tmp_path):
    assert call(url, "/rank", REQUEST, {"origin": "https://page.invalid"}).status == 403
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    with serving(model, token_file=tmp_path / "token") as server:
        for path, body in (("/rank", REQUEST), ("/reload", b""), ("/metrics", None), ("/openapi.json", None)):
            for headers in ({}, {"authorization": f"Bearer {TOKEN[:-1]}"}, {"authorization": "Bearer é"}):
                assert call(server.url, path, body, headers).status == 401
            answer(server.url, path, body, {"authorization": f"Bearer {TOKEN}"})
        assert answer(server.url, "/health") == {"status": "ok"}


def test_a_taken_port_and_a_missing_model_get_one_line(url, model, tmp_path, capsys):
    assert quorank(["serve", str(model), "--port", url.rpartition(":")[2]]) == 2
    assert "--port" in capsys.readouterr().err
    assert quorank(["serve", str(tmp_path / "none"), "--port", "0"]) == 2
    assert "does not exist" in capsys.readouterr().err


def assert_scores(url, requests, expected):
    for (status, body), row in zip(at_once(url, "/rank", requests), expected.to_pylist(), strict=True):
        assert status == 200, body
        for name in ("scores", "score_clicked"):
            np.testing.assert_allclose(body[name], row[name], atol=1e-4)


def test_posted_events_count_as_the_logs_own_do(shop, log):
    before, requests = pq.read_table(log), [one | {"timestamp": None} for one in shop.requests[:5]] + shop.requests
    expected = Ranker.load(shop.model, log=shop.folder / "whole.parquet").rank_table(pa.Table.from_pylist(requests))
    with serving(shop.model, log=log) as server:
        with pytest.raises(AssertionError, match="Not equal"):
            assert_scores(server.url, requests, expected)
        users = {event["user_id"] for event in shop.later}
        posts = [{"events": [event for event in shop.later if event["user_id"] == user]} for user in users]
        wrong = {"events": [shop.later[0] | {"item_id": "refused"}, shop.later[0] | {"timestamp": 1.7e12}]}
        *stored, refused = at_once(server.url, "/events", [*posts, posts[0], wrong])
        assert stored == [(200, {"stored": len(post["events"])}) for post in [*posts, posts[0]]]
        assert refused[0] == 422 and "timestamp" in refused[1]["error"]
        assert_scores(server.url, requests, expected)
        with pytest.raises(QuorankError, match="another server"), serving(shop.model, log=log):
            pass
    with serving(shop.model, log=log) as server:
        assert_scores(server.url, requests, expected)
    assert pq.read_table(log) == before


def test_recommendations_leave_out_what_a_user_has_seen_up_to_their_time(model, data, tmp_path):
    log = shutil.copy(data.folder.parent / "log.parquet", tmp_path)
    with serving(model, log=log) as server:
        request = {"user_id": 3, "keep_seen": False}
        before = answer(server.url, "/recommend", request)
        events = [{"user_id": 3, "item_id": item, "timestamp": 1_800_000_000} for item in before["ranked"]]
        answer(server.url, "/events", {"events": events})
        bodies = [request, request | {"timestamp": 1_800_000_000}, request | {"user_id": "stranger"}]
        after, earlier, stranger = (body["ranked"] for _, body in at_once(server.url, "/recommend", bodies))
    assert earlier == before["ranked"] and not set(after) & set(earlier) and len(stranger) == 10
    in_bulk = Ranker.load(model, log=log).recommend_table(pa.table({"user_id": [3]}), keep_seen=False)
    assert in_bulk["ranked"].to_pylist() == [after]


def test_a_carried_history_with_features_scores_as_in_a_table(shop):
    with serving(shop.model) as server:
        assert_scores(server.url, shop.lists, Ranker.load(shop.model).rank_table(pa.Table.from_pylist(shop.lists)))
        assert "candidate features" in call(server.url, "/recommend", {"history": []}).body["error"]


def test_no_value_of_any_field_makes_the_server_fail_and_the_description_has_them_all(shop, log):
    unnamed = []
    odd = [None, True, -1, 2**63 - 1, 10**30, 1e300, "", "é\0", "1,234", [], {"a": 1}, [[1]]]
    with serving(shop.model, log=log) as logged, serving(shop.model) as carried:
        cases = [(carried.url, "/rank", shop.lists[0]), (logged.url, "/rank", shop.requests[0])]
        for url, path, good in [*cases, (logged.url, "/events", shop.later[0])]:
            description = answer(url, "/openapi.json")
            schema = description["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
            if path == "/events":
                schema = description["components"]["schemas"][
                    schema["properties"]["events"]["items"]["$ref"].split("/")[-1]
                ]
            assert good.keys() - {"labels"} <= schema["properties"].keys()
            for name, value in itertools.product(good.keys() - {"labels"}, odd):
                body = good | {name: [value, *good[name][1:]] if isinstance(good[name], list) else value}
                response = call(url, path, {"events": [body]} if path == "/events" else body)
                named = name.removeprefix("candidate_").removeprefix("history_").removesuffix("stamp")
                if response.status != 200 and not (response.status == 422 and named in response.body["error"]):
                    unnamed.append((path, name, value, response.body))
        assert not unnamed, "\n".join(map(str, unnamed))
        assert "--log" in call(logged.url, "/rank", shop.lists[0]).body["error"]
    assert len(Ranker.load(shop.model, log=log).featurizer.logged) > pq.read_metadata(log).num_rows / 2


def test_events_that_cannot_be_stored_are_not_acknowledged_or_used(shop, log, tmp_path):
    request = shop.requests[0] | {"user_id": shop.later[0]["user_id"], "timestamp": None}
    (tmp_path / "file").touch()
    with serving(shop.model, log=log, posted=tmp_path / "file" / "posted") as server:
        before, response = answer(server.url, "/rank", request), call(server.url, "/events", {"events": shop.later})
        assert response.status == 503 and "--posted" in response.body["error"]
        assert answer(server.url, "/rank", request) == before


def test_a_tables_rows_score_as_in_python(planted, tmp_path):
    rows = planted[0][:1500].append_column("tags", pa.array([["a", "b", "c"][: n % 4] for n in range(1500)]))
    data = table_of(tmp_path, rows)
    train(data.folder, tmp_path / "run", settings_from({"base.max_steps": 4, "wandb.mode": "disabled"}), 1)
    model, given = export(tmp_path / "run", tmp_path / "model"), rows[:30].to_pylist()
    expected = TableRanker.load(model).score(rows[:30])
    with serving(model) as server:
        bodies = [{"rows": given[:10]}, {"rows": [{"label": 1}]}, {"rows": given[10:]}, {"rows": []}]
        (_, first), (status, refusal), (_, second), (_, empty) = at_once(server.url, "/rank", bodies)
        np.testing.assert_allclose(first["scores"] + second["scores"], expected, atol=1e-6)
        assert first["ranked"] == np.argsort(first["scores"])[::-1].tolist() and empty["scores"] == []
        assert status == 422 and "no column" in refusal["error"]
        assert "/rank" in answer(server.url, "/openapi.json")["paths"]
        for count in (1500, 3000):
            uneven = call(server.url, "/rank", {"rows": [given[0] | {"tags": ["a"] * 1000}] + given[:1] * count})
            assert uneven.status == 422 and "tags" in uneven.body["error"]


def point(link, target):
    link.with_name("next").symlink_to(target)
    link.with_name("next").replace(link)


def test_a_damaged_or_unfitting_export_is_refused_and_a_mended_one_is_taken(shop, model, tmp_path, monkeypatch):
    monkeypatch.setattr("quorank.pipelines.server.service._WATCH_SECONDS", 0.02)
    link, copy = tmp_path / "current", shutil.copytree(model, tmp_path / "copy")
    (copy / "model.safetensors").write_bytes(b"cut")
    point(link, model)
    with serving(link) as server, under_load(lambda _: answer(server.url, "/rank", REQUEST)) as (answers,):
        for target, reason in ((copy, "model.safetensors"), (shop.model, "restart"), (tmp_path / "none", "not exist")):
            point(link, target)
            response = call(server.url, "/reload", b"")
            assert response.status == 409 and reason in response.body["error"]
            assert reason in answer(server.url, "/health")["refused"]
        point(link, copy)
        shutil.copy(model / "model.safetensors", copy)
        wait_until(lambda: ("quorank_swaps_total", "done") in metrics_of(server.url), 30)
        assert answer(server.url, "/health")["refused"] is None
    np.testing.assert_allclose([one["scores"] for one in answers], [answers[0]["scores"]] * len(answers), atol=1e-5)


def test_an_export_whose_mode_is_set_while_it_loads_is_tried_again(model, tmp_path, monkeypatch):
    """A copy sets a file's mode after its last write."""
    monkeypatch.setattr("quorank.pipelines.server.service._WATCH_SECONDS", 0.02)
    link, modes = tmp_path / "current", [0o640]

    def disturbed(path):
        if modes:
            path.chmod(modes.pop())
        return read_weights(path)

    point(link, model)
    with serving(link) as server:
        monkeypatch.setattr("quorank.pipelines.serving.exported_model.read_weights", disturbed)
        point(link, shutil.copytree(model, tmp_path / "copy"))
        wait_until(lambda: ("quorank_swaps_total", "done") in metrics_of(server.url), 10)
        assert metrics_of(server.url)["quorank_swaps_total", "refused"] == 1


def test_reloads_that_wait_together_share_a_load(model):
    with serving(model) as server:
        assert {status for status, _ in at_once(server.url, "/reload", [{}] * 20)} == {200}
        assert metrics_of(server.url)["quorank_swaps_total", "done"] < 10


def test_events_that_come_while_a_model_loads_reach_it(shop, log, tmp_path, monkeypatch):
    link, loaded, posted, warm_up = tmp_path / "current", threading.Event(), threading.Event(), ServedModel.warm_up
    expected = Ranker.load(shop.model, log=shop.folder / "whole.parquet").rank_table(
        pa.Table.from_pylist(shop.requests)
    )

    def slowly(self, recommending):
        loaded.set()
        posted.wait(30)
        warm_up(self, recommending)

    point(link, shop.model)
    with serving(link, log=log) as server, closing(connect(server.url)) as reloading:
        answer(server.url, "/events", {"events": shop.later[:50]})
        monkeypatch.setattr(ServedModel, "warm_up", slowly)
        point(link, shutil.copytree(shop.model, tmp_path / "copy"))
        reloading.request("POST", "/reload")
        assert loaded.wait(30)
        answer(server.url, "/events", {"events": shop.later[50:]})
        posted.set()
        assert reloading.getresponse().status == 200
        assert_scores(server.url, shop.requests, expected)
