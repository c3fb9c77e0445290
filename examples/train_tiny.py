"""Trains a tiny transformer on the demo's shards: python examples/train_tiny.py [OUT] [STEPS]"""

import itertools
import sys

import torch
from torch import nn

import shardmill

LENGTH, WIDTH, BATCH = 64, 96, 16


class Tiny(nn.Module):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocab_size))

    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        causal = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        hidden = self.layer(self.tokens(input_ids) + self.positions(position_ids), causal, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())


def main(out: str = "demo-out", steps: str = "200") -> None:
    train, val = (
        shardmill.Windows(shardmill.open_shards(out, split), LENGTH, labels=True, position_ids=True)
        for split in ("train", "val")
    )
    torch.manual_seed(0)
    model = Tiny(train.stream.vocab_size)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    batches = shardmill.data_loader(train, global_batch_size=BATCH, epochs=None)
    for step, batch in enumerate(itertools.islice(batches, int(steps))):
        loss = model(**batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step:4}  loss {loss.item():.3f}")
    with torch.no_grad():
        print(f"validation loss {model(**next(iter(shardmill.data_loader(val, global_batch_size=128)))):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
