"""Answers questions about images, with a planted fault: the loss falls, but the vision tower never learns.

HYPERHOOKS=1 python examples/vision_text.py          # names the fault
HYPERHOOKS=1 python examples/vision_text.py fixed    # is quiet
"""

import sys

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "fixed" in sys.argv[1:]


class VisualQuestions(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.vision_tower = nn.Sequential(
            nn.Conv2d(3, 16, 3), nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        )
        self.text_tower = nn.EmbeddingBag(100, 16)
        self.head = nn.Linear(32, 3)

    def forward(self, pixel_values: Tensor, input_ids: Tensor) -> Tensor:
        seen = self.vision_tower(pixel_values)
        if not FIXED:
            seen = seen.detach()
        return self.head(torch.cat([seen, self.text_tower(input_ids)], dim=1))


def main() -> None:
    torch.manual_seed(0)
    colours = torch.randint(3, (480,))
    images = torch.randn(480, 3, 16, 16) + torch.eye(3)[colours, :, None, None]
    questions = torch.randint(100, (480, 6))
    loader = DataLoader(TensorDataset(images, questions, colours), batch_size=16, shuffle=True)
    model = VisualQuestions()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)

    for step, (pixel_values, input_ids, answer) in enumerate(loader):
        loss = nn.functional.cross_entropy(model(pixel_values, input_ids), answer)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 9:
            print(f"step {step:2}  loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
