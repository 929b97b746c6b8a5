"""`quorank serve`: answer HTTP requests with an exported model."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ..data.errors import QuorankError
from .model_source import ModelSource
from .server.settings import MAX_WAITING, ServerSettings

_NEEDED = ("starlette", "uvicorn", "httptools", "prometheus_client")
_IDLE_SECONDS = 75
"""A connection stays open for longer than a proxy keeps it, or the proxy would now and then write to a closed one."""
_STOP_SECONDS = 20


class Server(NamedTuple):
    """This is a server that is running."""

    url: str
    thread: threading.Thread


@contextmanager
def serve(
    model: str | Path,
    settings: ServerSettings | None = None,
    *,
    items: str | Path | None = None,
    text_model: str | None = None,
    allow_code: bool = False,
) -> Iterator[Server]:
    """Serve a model from a thread while the block runs, and then finish the requests that have come.

    The export at the path `model` is swapped in whenever it changes. The last arguments are those of `Ranker.load`.
    """
    settings = settings or ServerSettings()
    token = settings.token()
    if not all(map(find_spec, _NEEDED)):
        raise QuorankError("serve needs a web framework; install it with `pip install 'quorank[serve]'`")
    import uvicorn

    from .server.app import Api
    from .server.protocol import BoundedHeads
    from .server.service import Service

    source = ModelSource(Path(model), items, text_model, allow_code)
    with _bound(settings) as listener, closing(Service(source, settings)) as service:
        config = uvicorn.Config(
            Api(service, token).app,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            http=BoundedHeads,
            ws="none",
            limit_concurrency=4 * MAX_WAITING,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_STOP_SECONDS,
        )
        server, (host, port, *_) = uvicorn.Server(config), listener.getsockname()
        thread = threading.Thread(target=server.run, args=([listener],), name="quorank serve")
        thread.start()
        try:
            while not server.started:
                if not thread.is_alive():
                    raise QuorankError(f"the server could not start on --host {host} --port {port}")
                time.sleep(0.002)
            yield Server(f"http://{f'[{host}]' if ':' in host else host}:{port}", thread)
        finally:
            server.should_exit = True
            thread.join()


def _bound(settings: ServerSettings) -> socket.socket:
    """Take the port before the model is loaded, and listen only afterwards, so that a probe is refused until then."""
    host = "127.0.0.1" if settings.host == "localhost" else settings.host
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, settings.port))
    except OSError as error:
        listener.close()
        raise QuorankError(
            f"cannot listen on {settings.host} port {settings.port}: {error.strerror}; give another --host or --port"
        ) from error
    return listener
