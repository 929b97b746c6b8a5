"""Uvicorn's quick HTTP parser, with the limit on headers that it lacks."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from .settings import MAX_HEAD_BYTES


class BoundedHeads(HttpToolsProtocol):
    """Headers are held in memory before any token is checked, so a connection whose headers do not end is closed."""

    _held = 0
    """The bytes that have come since a head ended, or since a part of a body was handed on."""

    def data_received(self, data: bytes | memoryview) -> None:
        self._held += len(data)
        super().data_received(data)
        if self._held > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the headers have over {MAX_HEAD_BYTES:,} bytes")

    def on_headers_complete(self) -> None:
        self._held = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._held = 0
        super().on_body(body)
