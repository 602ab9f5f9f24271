"""Ordinary training in one process. Profile it with: HYPERHOOKS=profile python train.py"""

import torch
from model import accumulate_gradients, build_model

torch.set_num_threads(1)  # as each stage will have
model = build_model()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for step in range(6):
    accumulate_gradients(model, step, micro_batches=3)
    optimizer.step()
    optimizer.zero_grad()
