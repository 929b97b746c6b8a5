import equations
import pytest
import torch
from dsn_equations import adaptation, user_vector
from interaction_helpers import assert_same_gradients, plain_weights, shaken_model, stored_requests
from table_helpers import mixed, table_of, without

from quorank.pipelines.settings import settings_from
from quorank.pipelines.train import train

DOT = {"model.interaction": "dot"}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return table_of(tmp_path_factory.mktemp("dot"), without(mixed(), "amount", "row_id"), group="request")


@pytest.mark.parametrize("adapted", [False, True])
def test_on_a_log_it_is_the_rescaled_dot_product(data, tmp_path, adapted):
    model, collator, settings = shaken_model(data, tmp_path, DOT)
    requests, w, total = stored_requests(data, "test", 6), plain_weights(model), 0
    assignments = {field.name: field.row_map.assignment for field in collator.fields}
    batch = collator(requests)
    fast = model(batch, adapted)
    for t in range(len(requests)):
        history, candidates = (
            [equations.item_vector(w, data.catalogue, assignments, item) for item in items]
            for items in (requests.sequences.take(requests.sequence[t : t + 1]).values, requests.candidates[t])
        )
        film, patch = adaptation(w, candidates, settings.adapter if adapted else None)
        p = user_vector(w, history, 0, film)
        scores = torch.stack([(p * (1 + patch("dot", p)) * q).sum() for q in candidates])
        torch.testing.assert_close(fast[t].double(), scores, atol=2e-5, rtol=1e-5)
        total = total - scores.log_softmax(0)[requests.labels[t].argmax()]
    total.backward()
    model.summed_loss(batch, adapted).backward()
    assert_same_gradients(model, w)


@pytest.mark.parametrize("adapted", [False, True])
def test_on_a_table_a_learned_vector_stands_for_the_user(table, tmp_path, adapted):
    model, collator, settings = shaken_model(
        table, tmp_path, DOT | {"model.dim": 8, "adapter.dim": 8, "adapter.form": "paper"}
    )
    batch, w = collator(stored_requests(table, "test", 6)), plain_weights(model)
    fast, p = model(batch, adapted), w["network.interaction.user"]
    for t, candidates in enumerate(model.embed(batch).candidates.padded().double()):
        film, patch = adaptation(w, candidates, settings.adapter if adapted else None)
        scores = torch.stack([(p * (1 + patch("dot", p)) * film(q)).sum() for q in candidates])
        torch.testing.assert_close(fast[t].double(), scores, atol=2e-5, rtol=1e-5)


def test_it_learns_a_table(table, tmp_path):
    limits = {"base.max_epochs": 3, "adapter.max_epochs": 1, "trainer.accelerator": "cpu", "wandb.mode": "disabled"}
    metrics = train(table.folder, tmp_path / "run", settings_from(DOT | limits | {"trainer.threads": 1}), 1)
    assert metrics["base"]["validation"]["gauc"] > 0.7
