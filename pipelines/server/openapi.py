"""The OpenAPI description of the model that is being served."""

from importlib.metadata import version
from typing import Any

from .served_model import POST_EVENTS, RANK, RECOMMEND, ServedModel

_NUMBERS = {"type": "array", "items": {"type": "number"}}
_IDS = {"type": "array", "items": {"type": ["integer", "string"]}}
_TEXT = {"type": "string"}
_SUMMARIES = {
    RANK: "Score and order candidates, or a table's rows",
    RECOMMEND: "Find the best items of the catalogue",
    POST_EVENTS: "Store events, and add them to the histories and statistics",
}


def _object(**fields: Any) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": list(fields)}


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}


def _operation(path: str, summary: str, content: dict[str, Any]) -> dict[str, Any]:
    refusal = {"description": "Why the request was refused", "content": _json(_object(error=_TEXT))}
    responses = {"200": {"description": "The answer", "content": content}, "4XX": refusal, "503": refusal}
    return {"operationId": path[1:], "summary": summary, "responses": responses}


def describe(model: ServedModel, needs_token: bool) -> dict[str, Any]:
    """Describe every path, with the fields that this model reads and writes."""
    answers = {
        RANK: _object(scores=_NUMBERS, ranked=_IDS, **{f"score_{label}": _NUMBERS for label in model.labels}),
        RECOMMEND: _object(ranked=_IDS, scores=_NUMBERS),
        POST_EVENTS: _object(stored={"type": "integer"}),
    }
    paths, schemas = {}, {}
    for path, body in model.bodies.items():
        schema = body.adapter.json_schema(ref_template="#/components/schemas/{model}")
        schemas |= schema.pop("$defs", {})
        request = {"requestBody": {"required": True, "content": _json(schema)}}
        paths[path] = {"post": _operation(path, _SUMMARIES[path], _json(answers[path])) | request}
    health = _json(_object(status=_TEXT, version=_TEXT, refused={"type": ["string", "null"]}))
    paths["/reload"] = {"post": _operation("/reload", "Serve the export that is now at the model's path", health)}
    paths["/metrics"] = {"get": _operation("/metrics", "Metrics for Prometheus", {"text/plain": {"schema": _TEXT}})}
    public = _json(_object(status=_TEXT, version=_TEXT) | {"required": ["status"]})
    paths["/health"] = {"get": _operation("/health", "Say that the server is ready", public) | {"security": []}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Quorank", "version": version("quorank")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}] if needs_token else [],
    }
