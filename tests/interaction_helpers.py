"""A model at random weights and some requests, for comparing an interaction with its equations."""

import numpy as np
import pyarrow.parquet as pq
import torch
from helpers import SMALL

from quorank.data.requests import RequestSet
from quorank.modules.embeddings.replicated import ReplicatedTables
from quorank.modules.embeddings.tables import Tables
from quorank.modules.model import Model
from quorank.pipelines.runs.planning import plan_run
from quorank.pipelines.serving.scorer import build_collator
from quorank.pipelines.settings import settings_from


def shaken_model(data, folder, overrides):
    """Return a model with an adapter, its collator and its settings. No weight is left at zero."""
    usual = SMALL if data.schema.has_history else {"wandb.mode": "disabled"}
    run = plan_run(data.folder, folder, settings_from(usual | overrides))
    run.write()
    torch.manual_seed(0)
    every = [table for layout in run.spec.layouts for table in layout.tables]
    model = Model(run.spec, Tables(ReplicatedTables.create(every, 0, torch.device("cpu"))))
    model.add_adapter(run.settings.adapter)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval(), build_collator(run.spec, data.catalogue, run.folder), run.settings


def stored_requests(data, split, count=None):
    stored = RequestSet.from_arrow(pq.read_table(data.folder / split))
    return stored.take(np.arange(len(stored))[:count], 8)[0]


def plain_weights(model):
    return {name: tensor.double().requires_grad_() for name, tensor in model.named_state().items()}


def assert_same_gradients(model, weights):
    """A weight that one side leaves out must get no gradient from the other."""
    tables = model.tables.replicated
    named = {f"tables.{name}.weight": weight for name, weight in zip(tables.names, tables.weights, strict=True)}
    named |= {name: weight for name, weight in model.named_parameters() if not name.startswith("tables.")}
    for name, parameter in named.items():
        fast, plain = (torch.zeros_like(x) if x.grad is None else x.grad.to_dense() for x in (parameter, weights[name]))
        torch.testing.assert_close(
            fast.double(), plain.double(), atol=2e-4, rtol=2e-4, msg=lambda m, n=name: f"{n}: {m}"
        )
