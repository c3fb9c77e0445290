"""Trains on several processes, evaluates each source, and resumes from its checkpoint, at any number of processes:

torchrun --nproc-per-node 2 examples/train_ddp.py [OUT] [CHECKPOINT] [STEPS]
"""

import itertools
import os
import sys

import torch
import torch.distributed as distributed
from train_tiny import BATCH, LENGTH, Tiny

import shardmill

OPTIONS = {"length": LENGTH, "global_batch_size": BATCH, "position_ids": True}


@torch.no_grad()
def validation_loss(model: Tiny, out: str, source: str) -> float:
    """Ranks may get different numbers of batches here, so they meet only at the end."""
    totals = torch.zeros(2)
    for batch in shardmill.data_loader(out, split="val", source=source, drop_last=False, **OPTIONS):
        totals += torch.tensor([model(**batch), 1]) * len(batch["labels"])
    distributed.all_reduce(totals)
    return float(totals[0] / totals[1])


def main(out: str = "demo-out", checkpoint: str = "checkpoint.pt", steps: str = "200") -> None:
    distributed.init_process_group("gloo")
    stream = shardmill.open_shards(out)
    loader = shardmill.data_loader(stream, origins=True, epochs=None, **OPTIONS)
    torch.manual_seed(0)
    model = Tiny(stream.vocab_size)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    saved = {"model": model, "optimizer": optimizer, "loader": loader}
    for name, state in torch.load(checkpoint).items() if os.path.exists(checkpoint) else ():
        saved[name].load_state_dict(state)

    shared, first = torch.nn.parallel.DistributedDataParallel(model), loader.state_dict()["step"]
    for step, batch in enumerate(itertools.islice(loader, max(0, int(steps) - first)), first):
        loss = shared(batch["input_ids"], batch["position_ids"], batch["labels"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0 and distributed.get_rank() == 0:
            position = int(batch["position"][0])
            document = stream.document_at(position)
            origin = f"position {position} opens with {document['file']}, row {document['row']}"
            print(f"step {step:4}  loss {loss.item():.3f}  {origin}")

    losses = {source: validation_loss(model, out, source) for source in stream.manifest["sources"]}
    if distributed.get_rank() == 0:
        torch.save({name: one.state_dict() for name, one in saved.items()}, checkpoint)
        print("\n".join(f"validation loss on {source}: {loss:.4f}" for source, loss in losses.items()))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
