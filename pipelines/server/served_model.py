"""One export as a server holds it: the bodies that it takes, and its answers to them."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ...data.errors import QuorankError
from ...data.featurizer.event_log import EventLog
from ...data.featurizer.histories import HISTORY, USER_ID
from ...data.featurizer.one_request import Featurized
from ...data.featurizer.posted_events import PostedEvents
from ...data.io.cells import CANDIDATES
from ...data.requests import Values
from ...data.schema import USER
from ...data.settings import RequestFormat
from ..model_source import ModelSource
from ..ranker import Ranker
from ..table_ranker import FeaturizedRows, TableRanker
from .bodies import EVENTS, ROWS, Body, BodyType, Refusal, event_body, events_body, rank_body, recommend_body
from .settings import MAX_PADDED, ServerSettings

RANK, RECOMMEND, POST_EVENTS = "/rank", "/recommend", "/events"


class ServedModel:
    """This is a loaded export, with its log if it has one."""

    def __init__(self, source: ModelSource, settings: ServerSettings) -> None:
        # A link may be pointed elsewhere while its folder is being read.
        self.folder: Path = source.folder.resolve() if source.folder.exists() else source.folder
        source = source._replace(folder=self.folder)
        self.ranker = source.load(Ranker if source.manifest().spec.schema.has_history else TableRanker, settings.device)
        self._featurizer = featurizer = self.ranker.featurizer
        self.version = f"{zlib.crc32(json.dumps(self.ranker.manifest.files, sort_keys=True).encode()):08x}"
        self.labels = [o.label for o in featurizer.schema.objectives if o.loss != "listwise"]
        """Those that have a `score_LABEL`."""
        if settings.log is not None:
            featurizer.log = EventLog.read(settings.log, featurizer.schema, RequestFormat(posted=settings.posted))
        self.bodies = {RANK: rank_body(featurizer)}
        if not featurizer.packed and not featurizer.schema.of("candidate"):
            self.bodies[RECOMMEND] = recommend_body(featurizer)
        if featurizer.log is not None:
            self.posted = PostedEvents(featurizer.log)
            self._event = event_body(self.posted)
            self.bodies[POST_EVENTS] = events_body(self._event)
        self.has_recommended = False
        self._history_lists = [name for name in featurizer.list_columns(False, False, False) if name != HISTORY]
        self._multi_valued = [feature for feature in featurizer.schema.of("candidate") if feature.multi]
        self._optional = dict.fromkeys([*featurizer.columns_of["request"], USER_ID])
        self._user = USER_ID if featurizer.packed else featurizer.schema.feature(USER).column

    def warm_up(self, recommending: bool) -> None:
        """Answer a request of nothing known, so that no client waits for what is built at the first."""
        featurizer = self._featurizer
        if featurizer.packed:
            request: Body = {ROWS: [dict.fromkeys(featurizer.required(as_rows=True))]}
        else:
            request = {HISTORY: []} if featurizer.log is None else {USER_ID: None}
            if recommending and RECOMMEND in self.bodies:
                self.recommend([dict(request)])
            request |= {name: [None] for name in self.bodies[RANK].required if name.startswith("candidate_")}
            request[CANDIDATES] = [0]
        (answer,) = self.rank([request])
        if isinstance(answer, Exception):
            raise answer
        if not np.isfinite(answer["scores"]).all():
            raise QuorankError(f"{self.folder} gives scores that are not finite; export the run again")
        if featurizer.log is not None:
            self.add(self.encoded(self.posted.table([])))
        self.ranker.tally.clear()

    def take_over_from(self, old: "ServedModel") -> None:
        """Refuse to replace a model if that would fail its clients' requests, and ignore the fields only it read."""
        if lacking := [
            *(old.bodies.keys() - self.bodies.keys()),
            *(f"score_{n}" for n in old.labels if n not in self.labels),
        ]:
            raise QuorankError(f"{self.folder} has no {', '.join(lacking)}, which clients may use; restart to serve it")
        if needed := sorted(self._needs() - old._needs()):
            raise QuorankError(
                f"{self.folder} needs {', '.join(needed)}, which clients do not send; restart to serve it"
            )
        pairs = [(self.bodies[path], theirs) for path, theirs in old.bodies.items()]
        for ours, theirs in pairs + ([(self._event, old._event)] if POST_EVENTS in old.bodies else []):
            ours.ignored |= theirs.names | theirs.ignored

    def _needs(self) -> set[str]:
        featurizer = self._featurizer
        needs = {*self.bodies[RANK].required, *self._history_lists}
        needs |= set(featurizer.required(as_rows=True)) if featurizer.packed else set()
        return needs | ({f"{EVENTS}[].{name}" for name in self._event.required} if featurizer.log else set())

    def body_type(self, path: str) -> BodyType:
        """Return what a path takes, or say why this model does not answer it."""
        if path not in self.bodies:
            try:
                if path == POST_EVENTS:
                    raise QuorankError("this server keeps no events; start it with --log")
                self.ranker.manifest.require_catalogue(Path("the model"))
                self.ranker.manifest.require_recommending()
            except QuorankError as error:
                raise Refusal(404, str(error)) from None
        return self.bodies[path]

    def _completed(self, body: Body) -> Body:
        """Fill in what a file would need as an empty column."""
        if self._user in body:
            body.setdefault(USER_ID, body[self._user])
        elif USER_ID not in body and self._featurizer.log is not None:
            raise QuorankError(f"{USER_ID}: Field required")
        if body.get(HISTORY) == []:
            body = {name: [] for name in self._history_lists} | body
        return self._optional | body

    def options(self, body: Body, *names: str) -> dict[str, Any]:
        """Pick options from a body. A context column of the same name keeps its meaning."""
        return {name: body[name] for name in names if name in body and name not in self._optional}

    def _featurized(self, body: Body) -> Featurized | FeaturizedRows:
        ranker = self.ranker
        own = ranker.featurize(self._completed(body)) if isinstance(ranker, Ranker) else ranker.featurize(body[ROWS])
        # A model pads every list of values to the longest, so a small body could take gigabytes.
        for feature in self._multi_valued:
            lengths = own.requests.features["candidate"][feature.key].lengths if len(own.requests) else ()
            if len(lengths) * (longest := np.max(lengths, initial=0)) > MAX_PADDED:
                raise QuorankError(
                    f"{feature.source} has {len(lengths):,} lists of up to {longest:,} values, and their product must "
                    f"not be over {MAX_PADDED:,}; send fewer at once"
                )
        return own

    def rank(self, bodies: Sequence[Body]) -> list[Body | Exception]:
        """Score requests that have the same options. Each is featurized alone, so none changes how another is read."""
        ranker: Any = self.ranker
        answers, featurized = list[Any]([None] * len(bodies)), {}
        for number, body in enumerate(bodies):
            try:
                featurized[number] = self._featurized(body)
            except QuorankError as error:
                answers[number] = error
        options = self.options(bodies[0], "adapter", "blend")
        predictions = ranker.predict_featurized(list(featurized.values()), **options) if featurized else []
        for number, columns in zip(featurized, predictions, strict=True):
            scores, ids = columns.pop("score"), bodies[number].get(CANDIDATES)
            scores = scores if ids is None else scores.astype(np.float32)
            order = (-scores).argsort(kind="stable").tolist()
            answer = {"scores": scores.tolist(), "ranked": order if ids is None else [ids[at] for at in order]}
            answers[number] = answer | {name: own.tolist() for name, own in columns.items()}
        return answers

    def recommend(self, bodies: Sequence[Body]) -> list[Body]:
        """Find the best items for requests that have the same options."""
        assert isinstance(self.ranker, Ranker)
        self.has_recommended = True
        options = self.options(bodies[0], "top", "keep_seen", "adapter", "exact")
        found = self.ranker.recommend_many(list(map(self._completed, bodies)), **options)
        return [one._asdict() for one in found]

    def table(self, body: Body) -> pa.Table:
        """Make the table to store for a post of events."""
        events = [self._event.without_strangers(event, f"{EVENTS}[{n}].") for n, event in enumerate(body[EVENTS])]
        return self.posted.table(events)

    def encoded(self, table: pa.Table) -> Values:
        """Encode events for `add`, or refuse them."""
        assert self._featurizer.logged is not None
        return self._featurizer.logged.encoded(self.posted.log(table))

    def add(self, encoded: Values) -> int:
        """Let later requests see events. Count those that pass the log's filter and are no copies."""
        assert self._featurizer.logged is not None
        return self._featurizer.logged.add(encoded)
