from dataclasses import replace

import equations
import numpy as np
import pytest
import torch
from helpers import small, with_negatives, with_users_events

from quorank.data.loading.blocks import EventOrder
from quorank.data.loading.stream import training_stream
from quorank.data.requests import PADDING
from quorank.modules.embeddings.replicated import ReplicatedTables
from quorank.modules.embeddings.tables import Tables
from quorank.modules.model import Model
from quorank.modules.ops.fused import Dropout
from quorank.pipelines.runs.planning import plan_run
from quorank.pipelines.serving.scorer import build_collator


def build(data, folder, overrides=None):
    run = plan_run(data.folder, folder, small(overrides))
    run.write()
    torch.manual_seed(0)
    every = [table for layout in run.spec.layouts for table in layout.tables]
    model = Model(run.spec, Tables(ReplicatedTables.create(every, 0, torch.device("cpu"))))
    model.add_adapter(run.settings.adapter)
    return model.eval(), build_collator(run.spec, data.catalogue, run.folder)


def shake(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))


def some_requests(data, shared, size=24):
    """With candidate sets of several sizes, and a request with no history."""
    stream = training_stream(data, with_users_events(EventOrder(8, shared)), size, seed=0)
    requests = with_negatives(data, 6)(stream.requests(3))
    candidates, end = requests.candidates.copy(), requests.end.copy()
    candidates[np.arange(7) >= 2 + np.arange(len(requests))[:, None] % 6] = PADDING
    end[5] = 0
    return replace(requests, candidates=candidates, end=end)


@pytest.mark.parametrize("encoder", ["gru4rec", "sasrec"])
@pytest.mark.parametrize(("head", "loss"), [("mlp_dot", "softmax"), ("mlp", "bce")])
@pytest.mark.parametrize("adapted", [False, True])
def test_scores_loss_and_gradients_equal_the_plain_equations(data, tmp_path, monkeypatch, encoder, head, loss, adapted):
    monkeypatch.setattr("quorank.data.buckets._PASS_COST", 4)
    monkeypatch.setattr("quorank.data.buckets._STEP_COST", 0)
    model, collator = build(data, tmp_path, {"model.encoder": encoder, "model.head": head, "model.loss": loss})
    shake(model)
    requests = some_requests(data, shared=not adapted)
    batch = collator(requests, shared=not adapted)
    assert len(batch.buckets) > 1
    fast = model(batch, adapted)
    model.summed_loss(batch, adapted).backward()

    weights = {name: tensor.double().requires_grad_() for name, tensor in model.named_state().items()}
    assignments = {field.name: field.row_map.assignment for field in collator.fields}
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
            torch.testing.assert_close(parameter.grad.to_dense().double(), weights[name].grad, atol=2e-4, rtol=1e-4)


ABLATIONS = [{}, {"summary": "mean"}, {"film": False}, {"patches": "none"}, {"patches": "generated"}, {"slots": 3}]


@pytest.mark.parametrize("shape", ABLATIONS, ids=str)
def test_a_new_adapter_is_the_exact_identity_and_learns(data, tmp_path, shape):
    model, collator = build(data, tmp_path, {f"adapter.{name}": value for name, value in shape.items()})
    shake(model.network)
    batch = collator(some_requests(data, shared=False))
    base = model(batch, adapt=False)
    assert torch.equal(model(batch), base)

    model.summed_loss(batch).backward()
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
