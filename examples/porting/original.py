"""A PyTorch model that port.py rebuilds in MindSpore. Run it with HYPERHOOKS=stats."""

import torch
from torch import nn
from weights import BATCHES, WEIGHTS


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.act, self.down = nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(self.act(self.up(x)))


model = Block()
model.load_state_dict({name: torch.tensor(value) for name, value in WEIGHTS.items()})
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in BATCHES:
    optimizer.zero_grad()
    nn.functional.mse_loss(model(torch.tensor(x)), torch.tensor(y)).backward()
    optimizer.step()
