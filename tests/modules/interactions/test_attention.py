"""The attention over the history, against a loop over each candidate and event."""

from types import SimpleNamespace

import pytest
import torch

from quorank.modules.interactions.attention import HistoryAttention


@pytest.mark.parametrize("seed", range(3))
def test_each_candidate_reads_its_own_history_by_likeness_item_and_age(seed):
    torch.manual_seed(seed)
    attention, lengths = HistoryAttention(dim=4, max_history=5), torch.tensor([5, 2, 0])
    torch.nn.init.normal_(attention.by_age)
    events, items = torch.randn(3, 5, 4), torch.randint(0, 3, (3, 5))
    vectors, candidates = torch.randn(3, 3, 4), torch.arange(3).expand(3, 3)
    embedded = SimpleNamespace(histories=lambda: (events, items, lengths), batch=SimpleNamespace(candidates=candidates))
    fast = attention(vectors, embedded)
    for request, length in enumerate(lengths.tolist()):
        for item in range(3):
            query, total, weights = attention.query(vectors[request, item]), torch.zeros(4), 1.0
            for event in range(length):
                key, value = attention.key_value(events[request, event]).split(4)
                same = item != 0 and items[request, event] == item
                weight = (query @ key + attention.same_item * same + attention.by_age[length - 1 - event, 0]).exp()
                total, weights = total + weight * value, weights + weight
            torch.testing.assert_close(fast[request, item], total / weights)
