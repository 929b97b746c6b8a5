import encoder_equations
import pytest
import torch
from encoder_equations import PREFIX, Case

from quorank.modules.encoders.base import CausalEncoder, History, encoder_class
from quorank.modules.encoders.gru import GRU
from quorank.modules.registry import ENCODERS, ENCODERS_WITH_USER_ID
from quorank.modules.settings import ModelSettings

CAUSAL = [name for name in ENCODERS if name != "srgnn"]
MAX_HISTORY = 21
SETTINGS = ModelSettings(dim=12, hidden=10, layers=3, heads=3)
# The longest reaches the oldest tap at dilation 8. Others repeat a transition, follow an item by itself, and have a
# node whose numbers of predecessors and successors differ.
BATCHES = {
    "padded": [
        [3],
        [0, 1, 2, 1, 0, 1, 3, 3, 4, 1, 2, 0, 5, 0, 1, 4, 4, 2],
        [2, 2],
        [0, 1, 0, 1, 0, 2, 1],
        [4, 3, 2, 1],
    ],
    "one event": [[1]],
}
# Each tolerance is a share of the largest expected value.
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-10}


def shake(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))


@pytest.fixture(params=TOLERANCES, ids=str)
def dtype(request, monkeypatch):
    """The encoder's precision. float32 runs the CPU kernels that training uses; float64 allows a far finer check."""
    if request.param == torch.float64:
        # The CPU recurrence and SR-GNN's adjacency matrix are written for float32 alone.
        monkeypatch.setattr("quorank.data.devices.CPU_LOOPS", False)
        monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    previous = torch.get_default_dtype()
    torch.set_default_dtype(request.param)
    yield request.param
    torch.set_default_dtype(previous)


def padded_history(sequences):
    """Pad with random vectors, and with items that also occur among the real events."""
    shape = len(sequences), max(map(len, sequences))
    items = torch.randint(6, shape)
    for row, sequence in enumerate(sequences):
        items[row, : len(sequence)] = torch.tensor(sequence)
    vectors, user = 0.5 * torch.randn(*shape, SETTINGS.dim), torch.randn(len(sequences), SETTINGS.dim)
    return History(vectors.requires_grad_(), torch.tensor(list(map(len, sequences))), items, user.requires_grad_())


def assert_equals_the_equations(name, sequences, dtype, every_prefix):
    """Compare the outputs, and the gradients of every weight and input, with those of the equations in float64."""
    torch.manual_seed(0)
    encoder = encoder_class(name)(SETTINGS, MAX_HISTORY).eval()
    shake(encoder)
    history = padded_history(sequences)
    leaves = {f"{PREFIX}.{key}": weight for key, weight in encoder.named_parameters()}
    leaves |= {"vectors": history.vectors, "user": history.user}
    copies = {key: leaf.detach().double().requires_grad_() for key, leaf in leaves.items()}

    def encode():
        if every_prefix:
            return encoder.states(history, last_only=False)[history.positions < history.lengths[:, None]]
        return encoder(history)

    def equation(row, length):
        events = list(copies["vectors"][row, :length]), sequences[row][:length]
        case = Case(*events, copies["user"][row], SETTINGS.layers, SETTINGS.heads, MAX_HISTORY)
        return getattr(encoder_equations, name)(copies, case)

    def assert_close(what, actual, expected):
        assert actual.dtype == dtype
        tolerance = TOLERANCES[dtype] * max(expected.abs().max().item(), 0.01)
        torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=0, msg=lambda m: f"{what}: {m}")

    expected = []
    for row, sequence in enumerate(sequences):
        lengths = range(1, len(sequence) + 1) if every_prefix else [len(sequence)]
        expected += [equation(row, length) for length in lengths]
    actual, expected = encode(), torch.stack(expected)
    assert_close("output", actual, expected)
    with torch.no_grad():
        assert_close("output without gradients", encode(), expected)

    upstream = torch.randn_like(actual)
    gradients = torch.autograd.grad(actual, leaves, upstream, materialize_grads=True)
    expected_gradients = torch.autograd.grad(expected, copies, upstream.double(), materialize_grads=True)
    for key in leaves:
        assert_close(f"gradient of {key}", gradients[key], expected_gradients[key])


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("name", ENCODERS)
def test_the_last_state_and_its_gradients_equal_the_equations(name, batch, dtype):
    assert_equals_the_equations(name, BATCHES[batch], dtype, every_prefix=False)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("name", CAUSAL)
def test_every_prefix_and_its_gradients_equal_the_equations(name, batch, dtype):
    assert_equals_the_equations(name, BATCHES[batch], dtype, every_prefix=True)


def test_every_encoder_but_srgnn_is_causal():
    assert [name for name in ENCODERS if issubclass(encoder_class(name), CausalEncoder)] == CAUSAL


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


def stock(gru, vectors):
    layer = torch.nn.GRU(vectors.shape[2], gru.weight_hh_l0.shape[1], batch_first=True)
    return torch.func.functional_call(layer, dict(gru.named_parameters()), vectors, strict=True)[0]


@pytest.mark.parametrize("loops", [True, False])
@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_the_recurrence_equals_torchs(monkeypatch, scale, loops):
    monkeypatch.setattr("quorank.data.devices.CPU_LOOPS", loops)
    torch.manual_seed(0)
    gru, lengths = GRU(8, 20), torch.tensor([30, 7, 30, 1, *range(30, 0, -1), 2, 2, 2])
    history = History((scale * torch.randn(37, 30, 8)).requires_grad_(), lengths, None, None)
    weights = torch.randn(37, 30, 20) * (history.positions < lengths[:, None])[..., None]
    results = []
    for states in (gru.states(history), stock(gru, history.vectors)):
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
    ours, theirs = gru.states(history, last_only=True), history.at_last(stock(gru, vectors))
    torch.testing.assert_close(*(torch.autograd.grad(states.square().sum(), vectors) for states in (ours, theirs)))
    with torch.no_grad():
        torch.testing.assert_close(gru.states(history, last_only=True), theirs)
