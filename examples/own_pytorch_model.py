"""QR embeddings and the adapter inside a plain PyTorch model of your own."""

import torch
from torch import Tensor, nn

from quorank.modules.adapter import Adapter
from quorank.modules.embeddings.qr import QREmbedding, QREmbeddingBag

ITEMS, DIM = 10_000, 16


class TwoTower(nn.Module):
    """This model scores a candidate by its weighted dot product with the mean of the history."""

    def __init__(self) -> None:
        super().__init__()
        self.history = QREmbeddingBag(ITEMS, DIM, compression=8)
        self.items = QREmbedding(ITEMS, DIM, compression=8)
        self.weight = nn.Parameter(torch.ones(DIM))
        # Name the parameters that the adapter may patch, with their shapes.
        self.adapter = Adapter(DIM, {"weight": (DIM,)})

    def forward(self, history: Tensor, offsets: Tensor, candidates: Tensor, adapt: bool) -> Tensor:
        """Score [B, C] candidates, given the flat ids of the histories and the [B] offsets where they start."""
        user, weight = self.history(history, offsets)[:, None], self.weight
        distinct, indices = candidates.unique(return_inverse=True)
        items = self.items(distinct)
        if adapt:
            adaptation = self.adapter(items, indices, torch.ones_like(indices, dtype=torch.bool))
            user = adaptation.modulate(user, torch.arange(len(user)))
            weight = weight * (1 + adaptation.patches["weight"][:, None])
        return (user * weight * items[indices]).sum(2)


def main() -> list[float]:
    """Train the base and then the adapter on one random batch. Return the loss before and after each."""
    torch.manual_seed(0)
    model, losses = TwoTower(), []
    batch = torch.randint(ITEMS, (64 * 5,)), 5 * torch.arange(64), torch.randint(ITEMS, (64, 10))
    for adapt in (False, True):
        model.requires_grad_(not adapt).adapter.requires_grad_(adapt)
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.005)
        for step in range(21):
            loss = -model(*batch, adapt).log_softmax(1)[:, 0].mean()
            if step in (0, 20):
                losses.append(loss.item())
            if step < 20:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    return losses


if __name__ == "__main__":
    print(main())
