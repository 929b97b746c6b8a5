from dataclasses import replace

import dsn_equations as plain
import numpy as np
import pytest
import torch
from interaction_helpers import assert_same_gradients, plain_weights, shaken_model, stored_requests
from priced_lists import prepared_traffic, traffic
from table_helpers import mixed, table_of, without

from quorank.data.collate import IdDropout
from quorank.data.requests import NUMBERS, PADDING

TRAINING = IdDropout(key=0, rare=0, history=0)
"""Hides nothing, but gives a batch what the penalties need."""
UNIT = 3**-0.5
OPERATIONS = ["mlp", "pairs", "cross", "self_attention"]
DSN = {"model.interaction": "dsn", "table.dim": 8, "table.hidden": 12, "table.operations": OPERATIONS}
LINEAR = {"model.interaction": "linear"}


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """With two numbers, some of them missing, bags of up to three tags, and groups of unequal size."""
    rng, columns = np.random.default_rng(1), without(mixed(400), "row_id")
    columns["request"] = np.sort(rng.integers(0, 110, 400))
    columns["tags"] = [
        "|".join(f"t{n}" for n in rng.choice(6, size, replace=False)) for size in rng.integers(0, 4, 400)
    ]
    columns |= {"age": rng.normal(size=400), "city": [f"city {n}" for n in rng.integers(0, 20, 400)]}
    folder, roles = tmp_path_factory.mktemp("tables"), {"roles": ("tags:multi",)}
    return {
        "binary": table_of(folder / "binary", without(columns, "amount", "request"), **roles),
        "numeric": table_of(folder / "numeric", without(columns, "label", "request"), label="amount", **roles),
        "grouped": table_of(folder / "grouped", without(columns, "amount"), group="request", **roles),
        "no bags": table_of(folder / "single", without(columns, "amount", "request", "tags")),
    }


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return prepared_traffic(tmp_path_factory.mktemp("traffic"), *traffic(80))


class Reader:
    """Finds the vectors of requests in a dict of weights, without the collator's or the model's code."""

    def __init__(self, data, model, collator, requests):
        self.data, self.layouts, self.requests, self.w = data, model.spec.layouts, requests, plain_weights(model)
        self.assignments = {field.name: field.row_map.assignment for field in collator.fields}

    def candidates(self, t):
        """Return the positions of a request's candidates among those of all requests."""
        sizes = (self.requests.candidates != PADDING).sum(1)
        return range(sizes[:t].sum(), sizes[: t + 1].sum())

    def vector(self, field, indices):
        return sum(plain.embedding(self.w, field, *self.assignments[field][i].tolist()) for i in indices) / len(indices)

    def indices(self, feature, at):
        cells = self.requests.features[feature.scope][feature.key]
        if feature.transform and not feature.multi:
            return [cells[at, self.data.schema.features.index(feature)]]
        return cells.values[cells.offsets[at] : cells.offsets[at + 1]]

    def numbers(self, scope, at):
        names = [feature.name for feature in self.data.schema.of(scope) if feature.numbers]
        return dict(zip(names, self.requests.features[scope][NUMBERS][at].tolist(), strict=True)) if names else {}

    def packed(self):
        for layout in self.layouts:
            for place, member in enumerate(layout.members):
                yield layout.name, place, self.data.schema.features[member]

    def table_row(self, at, numbers):
        cells = [
            plain.Cell(feature.name, field, self.vector(field, self.indices(feature, at)), place)
            for field, place, feature in self.packed()
        ]
        return plain.Row(cells, self.numbers("candidate", at) if numbers else {})

    def penalty(self, at, l2, deep_l2):
        """A row bears 1/n of the penalty of a value that has n training rows. A bag is penalised by its mean."""
        total, counts = 0, self.data.catalogue.counts("cell")
        for field, _, feature in self.packed():
            indices = self.indices(feature, at)
            share = sum(1 / max(int(counts[index]), 1) for index in indices)
            total = total + share * plain.penalty(field, self.vector(field, indices), UNIT, l2, deep_l2)
        return total

    def item(self, item):
        return self.vector("item", [item]) + self.vector("popularity", [item])

    def summed(self, scope, at):
        vectors = [self.vector(feature.name, self.indices(feature, at)) for feature in self.data.schema.of(scope)]
        ranks = self.numbers(scope, at).values()
        return sum(vectors) + sum(plain.number_vector(self.w, scope, n, rank) for n, rank in enumerate(ranks))

    def history(self, t):
        sequences = self.requests.sequences
        first = sequences.offsets[self.requests.sequence[t]]
        events = range(first, first + self.requests.end[t])
        return [self.item(sequences.values[at]) + self.summed("event", at) for at in events]

    def log_row(self, t, at, item, numbers):
        cells, where = [plain.Cell("item", "item", self.item(item))], {"request": t, "candidate": at}
        for feature in self.data.schema.features:
            if feature.scope in where:
                vector = self.vector(feature.name, self.indices(feature, where[feature.scope]))
                cells.append(plain.Cell(feature.name, feature.name, vector))
        given = self.numbers("candidate", at) | self.numbers("request", t) if numbers else {}
        return plain.Row(cells, given, self.item(item) + self.summed("candidate", at))


def reads_numbers(overrides):
    usual = "both" if overrides["model.interaction"] == "dsn" else "buckets"
    return overrides.get("table.numbers", usual) != "buckets"


def plain_scores(w, rows, settings, adapted, **user):
    shape = settings.adapter if adapted else None
    if settings.model.interaction == "dsn" and any(not plain.is_linear(cell.field) for cell in rows[0].cells):
        return plain.dsn_scores(w, rows, UNIT, settings.table, shape, **user)
    return plain.linear_scores(w, rows, UNIT, shape, **user)


def check_table(data, folder, overrides, adapted=False):
    """Compare scores, the summed loss and every gradient."""
    model, collator, settings = shaken_model(data, folder, overrides)
    requests = stored_requests(data, "train", 6 if data.schema.group else 20)
    batch, reader = collator(requests, dropout=TRAINING), Reader(data, model, collator, requests)
    assert not (data.schema.group and batch.mask.all())
    fast, objective, total = model(batch, adapted), data.schema.objective, 0
    for t in range(len(requests)):
        rows = [reader.table_row(at, reads_numbers(overrides)) for at in reader.candidates(t)]
        scores, numeric = plain_scores(reader.w, rows, settings, adapted), objective.loss == "numeric"
        scores = objective.mean + objective.std * scores if numeric else scores
        torch.testing.assert_close(fast[t][batch.mask[t]].double(), scores, atol=2e-5, rtol=1e-5)
        for at, score, label in zip(reader.candidates(t), scores, requests.labels[t].tolist(), strict=False):
            total = total + (
                plain.squared_error(score, label, objective.std) if numeric else plain.log_loss(score, label)
            )
            total = total + reader.penalty(at, overrides.get("table.l2", 3), overrides.get("table.deep_l2", 2))
    loss = model.summed_loss(batch, adapted)
    torch.testing.assert_close(loss.double(), total, atol=0, rtol=1e-5)
    loss.backward()
    total.backward()
    assert_same_gradients(model, reader.w)
    return {layout.name: layout for layout in model.spec.layouts}


@pytest.mark.parametrize("attention", [False, True])
@pytest.mark.parametrize("operations", [*([name] for name in OPERATIONS), OPERATIONS], ids="+".join)
def test_each_operation_equals_its_equation(tables, tmp_path, operations, attention):
    check_table(tables["binary"], tmp_path, DSN | {"table.operations": operations, "table.attention": attention})


@pytest.mark.parametrize("label", ["binary", "numeric"])
@pytest.mark.parametrize("numbers", ["auto", "buckets", "normalised", "both"])
@pytest.mark.parametrize("model", [DSN, LINEAR], ids=["dsn", "linear"])
def test_numbers_and_labels(tables, tmp_path, model, numbers, label):
    check_table(tables[label], tmp_path, model | ({} if numbers == "auto" else {"table.numbers": numbers}))


def test_fields_of_different_widths(tables, tmp_path):
    data = tables["binary"]
    price = next(feature.name for feature in data.schema.features if feature.source == "price")
    layouts = check_table(data, tmp_path, DSN | {"table.dims": ["shop:8", "tags:12", f"{price}:0"]})
    deep = [layout for layout in layouts.values() if not layout.linear]
    widths = {data.schema.features[member].source: layout.dim for layout in deep for member in layout.members}
    assert widths == {"shop": 8, "tags": 12, "city": 4, "age": 4}


def test_a_network_with_no_field_is_the_linear_part(tables, tmp_path):
    data = tables["binary"]
    layouts = check_table(data, tmp_path, DSN | {"table.dims": [f"{f.name}:0" for f in data.schema.features]})
    assert all(layout.linear for layout in layouts.values())


def test_features_in_qr_tables(tables, tmp_path):
    layouts = check_table(tables["binary"], tmp_path, DSN | {"embedding.threshold": 15, "embedding.own_rows": False})
    assert len(layouts["linear_large"].tables) == 2


@pytest.mark.parametrize(("l2", "deep_l2"), [(0, 7), (11, 0)])
def test_each_penalty_follows_its_setting(tables, tmp_path, l2, deep_l2):
    check_table(tables["binary"], tmp_path, DSN | {"table.l2": l2, "table.deep_l2": deep_l2})


def test_an_epoch_penalises_each_single_value_once(tables, tmp_path):
    data = tables["no bags"]
    model, collator, _ = shaken_model(data, tmp_path, DSN)
    requests = stored_requests(data, "train")
    reader, total = Reader(data, model, collator, requests), 0
    for field, _, feature in reader.packed():
        for index in {index for at in range(len(requests)) for index in reader.indices(feature, at)}:
            total += plain.penalty(field, reader.vector(field, [index]), UNIT, 3, 2).item()
    penalties = model.network.interaction.penalties(model.embed(collator(requests, dropout=TRAINING)))
    assert sum(penalties).item() == pytest.approx(total, rel=1e-5)


@pytest.mark.parametrize("shape", [None, {}, {"film": False}, {"patches": "none"}, {"patches": "generated"}], ids=str)
@pytest.mark.parametrize("model", [DSN, LINEAR], ids=["dsn", "linear"])
def test_the_adapter_on_a_grouped_table(tables, tmp_path, model, shape):
    adapter = {
        f"adapter.{name}": value
        for name, value in ({"dim": 8, "max_epochs": 1, "form": "paper"} | (shape or {})).items()
    }
    check_table(tables["grouped"], tmp_path, model | adapter, adapted=shape is not None)


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize(
    "overrides",
    [DSN, DSN | {"table.dim": 16}, LINEAR, LINEAR | {"table.numbers": "both"}],
    ids=["dsn", "dsn at the model's width", "linear", "linear with numbers"],
)
def test_a_log_with_a_history_and_candidate_features(log, tmp_path, overrides, adapted):
    plainer = {"adapter.form": "paper", "model.statistics": False}
    model, collator, settings = shaken_model(log, tmp_path, overrides | plainer)
    requests = stored_requests(log, "test", 8)
    requests = replace(requests, end=np.where(np.arange(len(requests)) == 2, 0, requests.end))
    batch, reader = collator(requests, dropout=TRAINING), Reader(log, model, collator, requests)
    assert requests.end.max() > 1
    assert not batch.mask.all()
    fast, total = model(batch, adapted), 0
    for t in range(len(requests)):
        shown = zip(reader.candidates(t), requests.candidates[t], strict=False)
        rows = [reader.log_row(t, at, item, reads_numbers(overrides)) for at, item in shown]
        user = {"history": reader.history(t), "context": reader.summed("request", t)}
        scores = plain_scores(reader.w, rows, settings, adapted, **user)
        torch.testing.assert_close(fast[t][batch.mask[t]].double(), scores, atol=2e-5, rtol=1e-5)
        signs = torch.where(torch.arange(len(scores)) == requests.labels[t].argmax(), 1, -1)
        total = total - scores.log_softmax(0)[requests.labels[t].argmax()] - (signs * scores).sigmoid().log().sum()
    loss = model.summed_loss(batch, adapted)
    torch.testing.assert_close(loss.double(), total, atol=0, rtol=1e-5)
    loss.backward()
    total.backward()
    assert_same_gradients(model, reader.w)
