from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from quorank.data.batch import SharedNegatives
from quorank.modules.objectives import catalogue_loss
from quorank.modules.ops import fused, products


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("requests", [0, 5, 300])
def test_the_loss_and_its_gradients_are_those_of_a_corrected_softmax(monkeypatch, kernels, requests):
    monkeypatch.setattr(fused, "_has_kernels", lambda x: kernels)
    torch.manual_seed(0)
    users, items = torch.randn(requests, 8, requires_grad=True), torch.randn(40, 8, requires_grad=True)
    positives, drawn, log_chances = torch.randint(40, (requests,)), torch.randperm(40)[:30], -torch.rand(30)
    avoided = (drawn == positives[:, None]) | (torch.rand(requests, 30) < 0.2)
    avoided[:1] = True
    batch = SimpleNamespace(
        mask=torch.ones(requests, 1, dtype=bool),
        negatives=SharedNegatives(drawn, log_chances, avoided),
        candidates=positives[:, None],
    )
    loss, expected = catalogue_loss(users, items, items, batch, 0.1), 0 * (users.sum() + items.sum()).double()
    for user, positive, gone in zip(users.double(), positives, avoided, strict=True):
        weights = (items.double() @ user).exp()
        share = weights[positive] / (weights[positive] + (weights[drawn] / log_chances.exp())[~gone].sum())
        expected = expected - share.log() + 0.1 * (items[positive].square().sum() + items[drawn].square().sum() / 30)
    torch.testing.assert_close(loss, expected.float(), rtol=1e-5, atol=1e-5)
    gradients = [torch.autograd.grad(own, (users, items)) for own in (loss, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", [(3, 16), (256, 128), (7, 45, 128)])
def test_the_quick_linear_layer_keeps_float32_precision_and_torchs_setting(shape):
    torch.manual_seed(0)
    before = torch.backends.mkldnn.matmul.fp32_precision
    inputs = [torch.randn(size, requires_grad=True) for size in (shape, (96, shape[-1]), (96,))]
    results = products.linear(*inputs), functional.linear(*(tensor.double() for tensor in inputs)).float()
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)
    upstream = torch.randn_like(results[0])
    torch.testing.assert_close(*(torch.autograd.grad(own, inputs, upstream) for own in results), rtol=0, atol=3e-4)
    assert torch.backends.mkldnn.matmul.fp32_precision == before
