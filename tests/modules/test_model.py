from dataclasses import replace

import equations
import numpy as np
import pytest
import torch
from helpers import small

from quorank.data.collate import Collator
from quorank.data.loading.blocks import EventOrder
from quorank.data.loading.pools import Pools
from quorank.data.loading.sampler import PADDING, Sampler
from quorank.data.loading.stream import training_stream
from quorank.modules.adapter import Adapter
from quorank.modules.embeddings.tables import ReplicatedTables, Tables
from quorank.modules.encoders.base import CausalEncoder, History, encoder_class
from quorank.modules.encoders.gru import GRU
from quorank.modules.model import RankingModel, summed_loss
from quorank.modules.ops.fused import Dropout
from quorank.modules.settings import ENCODERS, ENCODERS_WITH_USER_ID, ModelSettings
from quorank.pipelines.runs.fields import assign_fields, plan_fields, row_maps


def build(data, folder, overrides=None):
    torch.manual_seed(0)
    settings = small({"embedding.order": "arbitrary"} | (overrides or {}))
    layouts = plan_fields(data, settings)
    assign_fields(folder, data, layouts, settings)
    tables = ReplicatedTables.create(
        [t for layout in layouts for t in layout.tables], 0, torch.device("cpu"), False, 1e-6
    )
    model = RankingModel(settings.model, settings.data.max_history, data.catalogue.fields, layouts, Tables(tables))
    model.adapter = Adapter(settings.model.dim, model.network.head.patch_shapes(), settings.adapter)
    return model.eval(), Collator(data.catalogue, row_maps(folder, layouts))


def shake(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))


def some_requests(data, shared, size=24):
    """With candidate sets of several sizes, and a request with no history."""
    sampler = Sampler(Pools.read(data.folder / "pools"), 6)
    requests = training_stream(data, EventOrder(8, shared), sampler, size, seed=0).requests(3)
    candidates, end = requests.candidates.copy(), requests.end.copy()
    candidates[np.arange(7) >= 2 + np.arange(len(requests))[:, None] % 6] = PADDING
    end[5] = 0
    return replace(requests, candidates=candidates, end=end)


@pytest.mark.parametrize("encoder", ["gru4rec", "sasrec"])
@pytest.mark.parametrize(("head", "loss"), [("mlp_dot", "softmax"), ("mlp", "bce")])
@pytest.mark.parametrize("adapted", [False, True])
def test_scores_loss_and_gradients_equal_the_plain_equations(data, tmp_path, monkeypatch, encoder, head, loss, adapted):
    monkeypatch.setattr("quorank.data.collate._PASS_COST", 4)
    monkeypatch.setattr("quorank.data.collate._STEP_COST", 0)
    model, collator = build(data, tmp_path, {"model.encoder": encoder, "model.head": head, "model.loss": loss})
    shake(model)
    requests = some_requests(data, shared=not adapted)
    batch = collator(requests, shared=not adapted)
    assert len(batch.buckets) > 1
    fast = model(batch, adapted)
    summed_loss(fast, batch, loss).backward()

    weights = {name: tensor.double().requires_grad_() for name, tensor in model.named_state().items()}
    assignments = {name: row_map.assignment for name, row_map in collator.row_maps.items()}
    total = 0
    for t in range(len(requests)):
        history = requests.sequences.take(requests.sequence[t : t + 1]).values[: requests.end[t]]
        history, candidates = (
            [equations.item_vector(weights, data.catalogue, assignments, item) for item in items if item != PADDING]
            for items in (history, requests.candidates[t])
        )
        scores = equations.scores(weights, getattr(equations, encoder), history, candidates, head == "mlp_dot", adapted)
        torch.testing.assert_close(fast[t][batch.mask[t]].double(), scores, atol=2e-5, rtol=1e-5)
        probability = torch.cat([scores[:1].sigmoid(), 1 - scores[1:].sigmoid()])
        total = total - (scores.log_softmax(0)[0] if loss == "softmax" else probability.log().mean())
    total.backward()
    tables = model.tables.replicated
    named = {f"tables.{name}.weight": weight for name, weight in zip(tables.names, tables.weights, strict=True)}
    for name, parameter in (named | dict(model.named_parameters())).items():
        if name in weights and weights[name].grad is not None:
            torch.testing.assert_close(parameter.grad.double(), weights[name].grad, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_ignores_padding_and_a_causal_one_gives_every_prefix(name):
    torch.manual_seed(0)
    encoder = encoder_class(name)(ModelSettings(dim=8, hidden=12), 9).eval()
    assert encoder.uses_user_id == (name in ENCODERS_WITH_USER_ID)
    shake(encoder)
    history = History(torch.randn(3, 9, 8), torch.tensor([9, 4, 1]), torch.randint(5, (3, 9)), torch.randn(3, 8))

    def alone(row, length):
        vectors, items = history.vectors[row : row + 1, :length], history.items[row : row + 1, :length]
        return encoder(History(vectors, torch.tensor([length]), items, history.user[row : row + 1]))[0]

    close = {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(encoder(history), torch.stack([alone(0, 9), alone(1, 4), alone(2, 1)]), **close)
    if isinstance(encoder, CausalEncoder):
        prefixes = torch.stack([alone(0, length) for length in range(1, 10)])
        torch.testing.assert_close(encoder.states(history, last_only=False)[0], prefixes, **close)


def test_srgnn_reads_the_graph_of_transitions():
    torch.manual_seed(0)
    encoder = encoder_class("srgnn")(ModelSettings(dim=4), 9).eval()
    shake(encoder)
    table, items = torch.randn(3, 4), torch.tensor([0, 1, 2, 1, 0, 1])
    edges = torch.tensor([[0.0, 1, 0], [1, 0, 1], [0, 1, 0]])
    messages = [edges / edges.sum(1, keepdim=True) @ part(table) for part in (encoder.incoming, encoder.outgoing)]
    history = History(table[items][None], torch.tensor([6]), items[None], torch.zeros(1, 4))
    expected = encoder.readout(encoder.cell(torch.cat(messages, 1), table)[items][None], history, True)[:, 0]
    torch.testing.assert_close(encoder(history), expected)


ABLATIONS = [{}, {"summary": "mean"}, {"film": False}, {"patches": "none"}, {"patches": "generated"}, {"slots": 3}]


@pytest.mark.parametrize("shape", ABLATIONS, ids=str)
def test_a_new_adapter_is_the_exact_identity_and_learns(data, tmp_path, shape):
    model, collator = build(data, tmp_path, {f"adapter.{name}": value for name, value in shape.items()})
    shake(model.network)
    batch = collator(some_requests(data, shared=False))
    base = model(batch, adapt=False)
    assert torch.equal(model(batch), base)

    summed_loss(model(batch), batch, "softmax").backward()
    torch.optim.SGD(model.adapter.parameters(), 0.1).step()
    assert not torch.allclose(model(batch), base)
    assert torch.equal(model(batch, adapt=False), base)


def test_the_adapter_samples_in_training_only(data, tmp_path):
    model, collator = build(data, tmp_path)
    shake(model)
    batch = collator(some_requests(data, shared=False))
    assert torch.equal(model(batch), model(batch))
    model.adapter.train()
    assert not torch.equal(model(batch), model(batch))


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    kept = Dropout(0.25)(torch.ones(50_001, 8))
    torch.testing.assert_close((kept == 0).float().mean(0), torch.full((8,), 0.25), atol=0.01, rtol=0)
    assert kept.mean().item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_the_cpu_recurrence_equals_torchs(scale):
    torch.manual_seed(0)
    gru, lengths = GRU(8, 20), torch.tensor([30, 7, 30, 1])
    history = History((scale * torch.randn(4, 30, 8)).requires_grad_(), lengths, None, None)
    weights = torch.randn(4, 30, 20) * (history.positions < lengths[:, None])[..., None]
    results = []
    for states in (gru.states(history), gru(history.vectors)[0]):
        results.append(
            [states * weights, *torch.autograd.grad((states * weights).sum(), [history.vectors, *gru.parameters()])]
        )
    for ours, theirs in zip(*results, strict=True):
        torch.testing.assert_close(ours, theirs, atol=2e-5 * theirs.abs().max().item(), rtol=0)


@pytest.mark.parametrize("lengths", [[1], [9], [3, 9, 1, 9]])
def test_the_recurrence_is_the_same_without_gradients_and_with_frozen_weights(lengths):
    torch.manual_seed(0)
    gru, vectors = GRU(8, 12).requires_grad_(False), torch.randn(len(lengths), 9, 8, requires_grad=True)
    history = History(vectors, torch.tensor(lengths), None, None)
    ours, theirs = gru.states(history, last_only=True), history.at_last(gru(vectors)[0])
    torch.testing.assert_close(*(torch.autograd.grad(states.square().sum(), vectors) for states in (ours, theirs)))
    with torch.no_grad():
        torch.testing.assert_close(gru.states(history, last_only=True), theirs)
