"""An HTTP client for the servers that the tests start on loopback."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from types import SimpleNamespace

MOST_REQUESTS = 20_000


def connect(url):
    assert url.startswith("http://127.0.0.1:")
    return HTTPConnection(url.removeprefix("http://"), timeout=60)


def call(url, path, body=None, headers=None):
    """POST a body, which is sent as JSON if it is a dict, or else GET."""
    with closing(connect(url)) as connection:
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, headers or {})
        response = connection.getresponse()
        text = response.read().decode()
    is_json = response.getheader("content-type") == "application/json"
    return SimpleNamespace(status=response.status, body=json.loads(text) if is_json else text, headers=response.headers)


def answer(url, path, body=None, headers=None):
    response = call(url, path, body, headers)
    assert response.status == 200, response.body
    return response.body


def at_once(url, path, bodies):
    """Send all requests before reading any answer, so that they wait together."""
    connections = [connect(url) for _ in bodies]
    for connection in connections:
        connection.connect()
    for connection, body in zip(connections, bodies, strict=True):
        connection.request("POST", path, json.dumps(body))
    responses = [connection.getresponse() for connection in connections]
    results = [(response.status, json.loads(response.read())) for response in responses]
    for connection in connections:
        connection.close()
    return results


@contextmanager
def under_load(*senders, pause=0.005):
    """Call each sender again and again with a rising number while the block runs. Yield a list of results for each."""
    stop, results = threading.Event(), [[] for _ in senders]

    def repeat(send, own):
        while not stop.is_set() and len(own) < MOST_REQUESTS:
            own.append(send(len(own)))
            time.sleep(pause)

    with ThreadPoolExecutor(len(senders)) as threads:
        running = [threads.submit(repeat, *pair) for pair in zip(senders, results, strict=True)]
        try:
            yield results
        finally:
            stop.set()
        for one in running:
            one.result()
