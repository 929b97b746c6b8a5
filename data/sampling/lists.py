"""Each training event's own negatives, by the laws of `loading/sampler.py`, which draws the held-out ones.

That sampler draws until a list is full. This one makes a fixed number of proposals for every event at once, and keeps
the first that are fresh. T is events, and K the proposals of each.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..dataset import Dataset
from ..devices import has_loops, resident, send
from ..hashing import combined, key_of
from ..integer_ops import first_distinct, gather, occurrences, uniforms
from ..loading.blocks import EventOrder
from ..loading.pools import Pools
from ..loading.stream import training_stream
from ..requests import PADDING, Requests
from ..schema import ITEM

_TRIES_A_NEGATIVE = (1.25, 1.5, 2, 3, 5, 8)
_TRIAL_EVENTS, _MOST_FALLBACKS = 1024, 0.01
_CHOICES = 5
"""The numbers that decide an event's kind of draw, and its pools."""


class Lists(NamedTuple):
    """These are the candidate lists of some events."""

    candidates: Tensor
    """[T, 1 + negatives], the positive first, filled with `PADDING`."""
    fallbacks: Tensor
    """The number of events whose pools ran out, so that they took negatives from all items, or have fewer."""


class _Targets(NamedTuple):
    """These are events on the device, each with a name that seeds its draws, and its ranges of `UserEvents`."""

    positives: Tensor
    names: Tensor
    first: Tensor
    last: Tensor
    end: Tensor
    stop: Tensor


class ListSampler:
    """This sampler draws an event's negatives by the law that its data was prepared for.

    They depend on the key and the event alone, so not on which rank has it.
    """

    def __init__(self, data: Dataset, negatives: int, device: torch.device) -> None:
        self._negatives, self._device, self._tries = negatives, device, 0
        self._fair = data.manifest.options.get("sampler") == "fair"
        pools = Pools.read(data.files.path("pools"))
        self._categories = len(pools.offsets) - 2
        self._first, self._size = int(pools.offsets[-2]), int(pools.offsets[-1] - pools.offsets[-2])
        self._items, self._accept, self._alias, self._offsets = (
            resident(part, device) for part in (pools.items, pools.accept, pools.alias, pools.offsets)
        )
        if not self._fair:
            self._of_item, self._of_item_offsets = (resident(part, device) for part in pools[-2:])
        repeats = self._fair and data.manifest.repeats
        self._counts = resident(data.catalogue.counts(ITEM), device) if repeats else None
        trial = training_stream(data, EventOrder(1, user_events=True, later_events=True), _TRIAL_EVENTS, 0)
        if trial.steps_per_epoch:
            self._calibrate(trial.requests(0))

    def _calibrate(self, requests: Requests) -> None:
        """Choose the fewest proposals that fill nearly all of these lists, which are the same on every rank."""
        for share in _TRIES_A_NEGATIVE:
            self._tries = math.ceil(share * self._negatives) + 4
            if int(self.draw(requests, 0).fallbacks) <= _MOST_FALLBACKS * len(requests):
                return

    def draw(self, requests: Requests, key: int) -> Lists:
        """Draw for requests that have their `user_events`, and their positive as their only candidate."""
        events, tries, everything = requests.user_events, self._tries, self._tries + self._tries // 3
        assert events is not None and tries
        names = combined(combined(requests.user, requests.past_events), requests.candidates[:, 0]).view("int64")
        parts = requests.candidates, names, events.first, events.last, events.end, events.stop
        targets, items = _Targets(*(send(part, self._device) for part in parts)), send(events.items, self._device)
        width = min(math.ceil(1.5 * self._negatives) + 4, tries) if has_loops(items) else everything
        negatives, last = self._fresh(targets, items, key, width)
        # A CPU can look at its results for free, so it makes later proposals only for the lists that need them.
        while width < everything and len(short := (last == width).nonzero()[:, 0]):
            width = min(2 * width, everything)
            negatives[short], last[short] = self._fresh(_Targets(*(own[short] for own in targets)), items, key, width)
        return Lists(torch.cat([targets.positives, negatives], 1), (last >= tries).sum())

    def _fresh(self, targets: _Targets, items: Tensor, key: int, width: int) -> tuple[Tensor, Tensor]:
        """Return the negatives among each event's first `width` proposals, and the last one's column, or `width`."""
        device, positives, tries = self._device, targets.positives, min(self._tries, width)
        counters = targets.names[:, None] + torch.arange(_CHOICES + width, device=device)
        choices, own, spare = uniforms(key, counters).split([_CHOICES, tries, width - tries], 1)
        popular = choices[:, :1] < 0.5

        places = self._first + own * self._size if self._fair else self._mixed(positives, choices[:, 1:], own)
        slots = places.long()
        # What the slot leaves of a number is the coin of the alias method.
        aliased = popular & (places - slots >= gather(self._accept, slots))
        drawn = torch.where(aliased, gather(self._alias, slots), gather(self._items, slots))
        proposals = torch.cat([drawn, gather(self._items, (self._first + spare * self._size).long())], 1)

        had = occurrences(proposals, items, targets.first, targets.last)
        if self._counts is None:
            usable = had == 0
        else:
            # The user's own events are taken out of the pool, or they would make the history's items likelier.
            by_event = popular & (torch.arange(width, device=device) < tries)
            coins = uniforms(key_of(key, "own"), counters[:, _CHOICES:].contiguous())
            usable = gather(self._counts, proposals) * torch.where(by_event, 1 - coins, 1) > had
            usable &= occurrences(proposals, items, targets.end, targets.stop) == 0
        columns = first_distinct(proposals, usable, self._negatives)
        negatives = torch.nn.functional.pad(proposals, (0, 1), value=PADDING).gather(1, columns)
        return negatives, columns[:, -1]

    def _mixed(self, positives: Tensor, choices: Tensor, numbers: Tensor) -> Tensor:
        """Map [T, K] numbers to places in up to three pools: one of the positive's, and others at random."""
        count = self._categories
        start, stop = gather(self._of_item_offsets, positives), gather(self._of_item_offsets, positives + 1)
        pools = gather(self._of_item, start + (choices[:, :1] * (stop - start)).long()).long()
        if count > 1:
            second, third = (choices[:, 1:2] * (count - 1)).long(), (choices[:, 2:3] * (count - 2)).long()
            pools = torch.cat([pools, (pools + 1 + torch.cat([second, third + (third >= second)], 1)) % count], 1)
        starts = gather(self._offsets, pools).double()
        sizes = gather(self._offsets, pools + 1) - starts
        if count > 1:
            numbers = numbers * (1 + (3 * choices[:, 3:]).floor()).clamp(max=count)
            turns = numbers.long()
            starts, sizes, numbers = starts.gather(1, turns), sizes.gather(1, turns), numbers - turns
        return torch.addcmul(starts, numbers, sizes)
