import pytest
import torch

from quorank.modules.rivals import RivalAdapter, _standing
from quorank.modules.settings import AdapterShape


def inputs(seed=0):
    torch.manual_seed(seed)
    mask = torch.arange(6) < torch.tensor([[6], [3], [1]])
    return torch.randn(3, 6, 8), torch.randn(3, 6, 2), torch.randn(3, 6, 2), mask


def test_a_new_adapter_corrects_nothing():
    assert not RivalAdapter(8, 2, 2, AdapterShape(dim=8), recency=True)(*inputs()).any()


@pytest.mark.parametrize("seed", range(3))
def test_a_correction_depends_on_the_rivals_but_not_on_their_order_or_padding(seed):
    *values, mask = inputs(seed)
    adapter = RivalAdapter(8, 2, 2, AdapterShape(dim=8), recency=True).eval()
    for parameter in adapter.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    whole, order = adapter(*values, mask), torch.randperm(3)
    alone = adapter(*(value[1:2, order] for value in values), mask[1:2, :3])
    torch.testing.assert_close(alone[0], whole[1, order], atol=1e-4, rtol=1e-4)
    fewer = adapter(*(value[1:2, :2] for value in values), mask[1:2, :2])
    assert not torch.allclose(fewer[0], whole[1, :2], atol=1e-3)


def test_standing_is_the_share_of_rivals_below_less_that_above():
    mask, values = inputs()[-1], torch.randint(0, 3, (3, 6, 2)).float()
    signs = (values[:, :, None] - values[:, None]).sign() * mask[:, None, :, None]
    torch.testing.assert_close(_standing(values, mask)[mask], (signs.sum(2) / mask.sum(1)[:, None, None])[mask])
