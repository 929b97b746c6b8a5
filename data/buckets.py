"""A batch's sequences, padded into buckets of similar length."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from .batch import Bucket
from .devices import send
from .integer_ops import gather
from .requests import Requests

_MAX_BUCKETS = 4
_PASS_COST, _STEP_COST = 256, 16
"""What one more bucket costs on a CPU, in padded positions: a pass of the encoder, and each step of a recurrence."""


def _cuts(lengths: np.ndarray) -> list[int]:
    """Greedily split descending lengths where that saves the most padding."""
    cuts = [0, len(lengths)]
    while len(cuts) <= _MAX_BUCKETS and len(lengths) > 1:
        savings = np.concatenate([(lengths[a] - lengths[a:b]) * np.arange(b - a, 0, -1) for a, b in pairwise(cuts)])
        savings -= _PASS_COST + _STEP_COST * lengths
        if savings.max() < 0:
            break
        cuts = sorted([*cuts, int(savings.argmax())])
    return cuts


def bucketed(
    requests: Requests, end: np.ndarray, events: Tensor, shared: bool, with_events: bool, one_bucket: bool
) -> tuple[list[Bucket], np.ndarray]:
    """Return the buckets, and each request's index among their states, for histories that stop at `end`.

    `events` has the index of each event's item among the batch's items.
    """
    sequences, sequence, device = requests.sequences, requests.sequence, events.device
    lengths = sequences.lengths
    order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    target_of, first_state = np.zeros(len(sequences), np.int64), np.zeros(len(sequences), np.int64)
    target_of[sequence] = np.arange(len(sequence))
    buckets, states = [], 0
    for start, stop in pairwise([0, len(order)] if one_bucket else _cuts(lengths[order])):
        members = order[start:stop]
        if len(members):
            width = int(lengths[members[0]])
            starts, own, targets = (send(part[members], device) for part in (sequences.offsets, lengths, target_of))
            positions = torch.arange(width, device=device)
            real = positions < own[:, None]
            places = (starts[:, None] + positions) * real
            buckets.append(Bucket(gather(events, places) * real, own, targets, places if with_events else None))
            stride = width if shared else 1
            first_state[members] = states + stride * np.arange(len(members))
            states += stride * len(members)
    return buckets, np.where(end > 0, first_state[sequence] + (end - 1 if shared else 0), states)
