"""The JSON bodies that a model takes. Their types come from its schema, and both check and describe them."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, NotRequired

from pydantic import AliasChoices, Field, GetPydanticSchema, StrictBool, TypeAdapter, ValidationError
from pydantic_core import CoreSchema, core_schema
from typing_extensions import TypedDict

from ...data.errors import QuorankError, suggestion
from ...data.featurizer.featurizer import Featurizer
from ...data.featurizer.histories import HISTORY, HISTORY_TIME, USER_ID
from ...data.featurizer.open_requests import own_list_columns
from ...data.featurizer.posted_events import PostedEvents
from ...data.io.cells import CANDIDATES, LABELS, SOURCE
from ...data.schema import GAP, USER, Feature
from ..serving.manifest import MAX_TOP
from .settings import MAX_IDS, MAX_LISTED, MAX_TEXT

ROWS, EVENTS = "rows", "events"
Body = dict[str, Any]


class Refusal(Exception):
    """A request is answered with this status and message, and nothing else is done."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def _either(what: str, *choices: CoreSchema) -> Any:
    """A plain union would complain once for each of its choices."""
    schema = core_schema.union_schema(
        list(choices), mode="left_to_right", custom_error_type="type", custom_error_message=f"must be {what}"
    )
    return Annotated[Any, GetPydanticSchema(lambda *_: schema)]


def _list(of: Any, most: int) -> Any:
    return Annotated[list[of], Field(max_length=most, fail_fast=True)]


_INTEGER = core_schema.int_schema(strict=True, ge=-(2**63), lt=2**63)
_FLOAT, _NONE = core_schema.float_schema(strict=True, allow_inf_nan=False), core_schema.none_schema()
_TEXT, _SHORT_TEXT = core_schema.str_schema(strict=True), core_schema.str_schema(strict=True, max_length=MAX_TEXT)
_SCALARS = _TEXT, _INTEGER, _FLOAT, core_schema.bool_schema(strict=True), _NONE
_NUMBERS = core_schema.float_schema(allow_inf_nan=False), _NONE
_ID_CHOICES = core_schema.int_schema(strict=True), _SHORT_TEXT
_ID = _either(f"an integer, or text of up to {MAX_TEXT:,} characters", *_ID_CHOICES)
_USER = _either(f"an integer, text of up to {MAX_TEXT:,} characters, or null", *_ID_CHOICES, _NONE)
_TIME = _either("a number or a date", _INTEGER, _FLOAT, _SHORT_TEXT)
_TIME_OR_NONE = _either("a number, a date or null", _INTEGER, _FLOAT, _SHORT_TEXT, _NONE)
_SCALAR = _either("text, a finite number, true, false or null", *_SCALARS)
_SEVERAL = _either(
    "a value or a list of values", *_SCALARS, core_schema.list_schema(core_schema.union_schema(list(_SCALARS)))
)
_WEIGHT = Annotated[float, Field(strict=True, ge=-1e15, le=1e15)]
"""A larger one could make a score too large for float32."""
_STORED = {
    "text": Any,
    "number": _either("a finite number or null", *_NUMBERS),
    "texts": _SEVERAL,
    "numbers": _list(_either("a finite number or null", *_NUMBERS), MAX_LISTED) | None,
}


def _object(required: Mapping[str, Any], optional: Mapping[str, Any], extra: str) -> Any:
    fields = {name: NotRequired[kind] for name, kind in optional.items()} | dict(required)
    kind: Any = TypedDict("Body", fields)  # pyright: ignore[reportArgumentType, reportGeneralTypeIssues]
    kind.__pydantic_config__ = {"extra": extra}
    return kind


class BodyType:
    """This checks one kind of JSON object. A field that it neither knows nor is told to ignore is a mistake."""

    def __init__(self, required: Mapping[str, Any], optional: Mapping[str, Any], ignored: Collection[str] = ()) -> None:
        self.required, self.names, self.ignored = set(required), {*required, *optional}, set(ignored)
        self.type = _object(required, optional, extra="allow")
        self.adapter: TypeAdapter[Body] = TypeAdapter(self.type)

    def read(self, content: bytes | bytearray) -> Body:
        """Parse and check a body."""
        try:
            return self.without_strangers(self.adapter.validate_json(content))
        except ValidationError as error:
            problem = error.errors(include_url=False, include_input=False)[0]
            path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
            status = 400 if problem["type"] == "json_invalid" else 422
            raise Refusal(status, f"{path[1:200] or 'the body'}: {problem['msg']}") from None

    def without_strangers(self, body: Body, where: str = "") -> Body:
        """Drop the fields to ignore, and refuse any other that is not known."""
        for name in body.keys() - self.names:
            if name not in self.ignored:
                fix = suggestion(name[:60], self.names) or f"; the fields are {', '.join(sorted(self.names))}"
                if name.startswith(HISTORY) and HISTORY not in self.names:
                    fix = "; this server takes histories from its --log, so leave it out"
                raise QuorankError(f"{where}{name[:60]} is not a field of this request{fix}")
            del body[name]
        return body


def _cell(feature: Feature) -> Any:
    return _SEVERAL if feature.multi or feature.length else _SCALAR


def _request_fields(featurizer: Featurizer) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the required and the optional fields of a request, apart from its candidates."""
    schema, features = featurizer.schema, featurizer.encoder.features
    optional = {USER_ID: _USER, schema.feature(USER).column: _USER, str(schema.time): _TIME_OR_NONE}
    optional |= {feature.column: _cell(feature) for feature in features["request"] if feature.column != GAP}
    if featurizer.log is not None:
        return {USER_ID: _USER} if schema.feature(USER).column == USER_ID else {}, optional
    optional[HISTORY_TIME] = _list(_TIME, MAX_IDS)
    optional |= {f"history_{f.column}": _list(_cell(f), MAX_IDS) for f in features["event"] if f.column != GAP}
    return {HISTORY: _list(_ID, MAX_IDS)}, optional


def _outcomes(featurizer: Featurizer) -> list[str]:
    """A logged request may be sent as it is, with the columns that only training reads."""
    schema = featurizer.schema
    names = LABELS, SOURCE, "request_id", schema.group, schema.weight, schema.position
    return [*filter(None, names), *(objective.label for objective in schema.objectives)]


def rank_body(featurizer: Featurizer) -> BodyType:
    """Make the type of a request to rank candidates, or to score a wide table's rows."""
    options = {"adapter": StrictBool, "blend": dict[str, _WEIGHT]}
    if featurizer.packed:
        lists = featurizer.schema.named("multi")
        columns = [*featurizer.required(as_rows=True), *featurizer.packed.history]
        row = _object({}, {name: _SEVERAL if name in lists else _SCALAR for name in columns}, extra="ignore")
        return BodyType({ROWS: _list(row, MAX_LISTED)}, options)
    required, optional = _request_fields(featurizer)
    required[CANDIDATES] = _list(_ID, MAX_LISTED)
    required |= {f"candidate_{f.column}": _list(_cell(f), MAX_LISTED) for f in featurizer.encoder.features["candidate"]}
    return BodyType(required, options | optional, _outcomes(featurizer))


def recommend_body(featurizer: Featurizer) -> BodyType:
    """Make the type of a request for the best items of the catalogue."""
    required, optional = _request_fields(featurizer)
    options = {"top": Annotated[int, Field(strict=True, ge=1, le=MAX_TOP)], "exact": StrictBool}
    options |= dict.fromkeys(("keep_seen", "adapter"), Annotated[bool | None, Field(strict=True)])
    options |= dict.fromkeys(own_list_columns(featurizer.encoder), _list(_ID, MAX_IDS) | None)
    return BodyType(required, options | optional, _outcomes(featurizer))


def event_body(posted: PostedEvents) -> BodyType:
    """Make the type of one event."""
    fields = {
        name: _SCALAR if kind == "text" and name in posted.required else _STORED.get(kind)
        for name, kind in posted.kinds.items()
    }
    fields |= dict.fromkeys(posted.ids, _ID) | {posted.time: _TIME}
    for name, alias in posted.aliases.items():
        fields[name] = Annotated[fields[name], Field(validation_alias=AliasChoices(name, alias))]
    return BodyType({name: fields.pop(name) for name in posted.required}, fields)


def events_body(event: BodyType) -> BodyType:
    """Make the type of a post of events."""
    return BodyType({EVENTS: _list(event.type, MAX_LISTED)}, {})
