"""Trains a small transformer in eager PyTorch and through hipgraph, from one start, and compares the losses."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

STEPS, BATCH, LENGTH, TOKENS, WIDTH, HEADS = 100, 8, 16, 16, 32, 2
device = "cuda" if torch.cuda.is_available() else "cpu"


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(TOKENS, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, TOKENS))

    def forward(self, text):
        x = self.tokens(text[:, :-1]) + self.positions
        q, k, v = self.qkv(x).view(BATCH, LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return F.cross_entropy(self.head(x + self.mlp(x)).flatten(0, 1), text[:, 1:].flatten())


def train(model, batches):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-3), []
    for text in batches:
        loss = model(text)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


torch.manual_seed(0)
# Each text counts in steps of its own, so predicting a token takes a look at earlier ones.
starts, steps = torch.randint(TOKENS, (STEPS, BATCH, 1)), torch.randint(1, 4, (STEPS, BATCH, 1))
batches = ((starts + steps * torch.arange(LENGTH + 1)) % TOKENS).to(device)
model = Transformer().to(device)

expected = train(copy.deepcopy(model), batches)
losses = train(torch.compile(model, backend="hipgraph"), batches)

error = (losses / expected - 1).abs().max()
print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f} in {STEPS} steps")
print(f"largest error against eager PyTorch's loss: {error:.1e} of it")
assert error < 0.01
