"""Trains with transformers' Trainer, evaluates each source, and resumes from the last checkpoint:

python examples/train_transformers.py [OUT] [CHECKPOINTS] [STEPS]
"""

import sys
from pathlib import Path

import transformers

import shardmill

LENGTH, BATCH = 64, 16


class PhasedTrainer(transformers.Trainer):
    def get_train_dataloader(self):
        """Trainer's own would shuffle the phases into one another."""
        batch = self.args.per_device_train_batch_size * self.args.world_size
        return shardmill.data_loader(self.train_dataset, global_batch_size=batch, seed=self.args.seed)


def main(out: str = "demo-out", checkpoints: str = "checkpoints", steps: str = "200") -> None:
    def windows(split: str, source: str | None = None) -> shardmill.Windows:
        return shardmill.Windows(shardmill.open_shards(out, split, source=source), LENGTH, labels="unshifted")

    train = windows("train")
    sources = list(train.stream.manifest["sources"])
    transformers.set_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
    trainer = PhasedTrainer(
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=train.stream.vocab_size, **shape)),
        transformers.TrainingArguments(
            checkpoints,
            max_steps=int(steps),
            per_device_train_batch_size=BATCH,
            learning_rate=3e-3,
            lr_scheduler_type="constant",
            save_steps=10,
            save_total_limit=1,
            report_to="none",
        ),
        train_dataset=train,
        eval_dataset={source: windows("val", source) for source in sources},
    )
    trainer.train(resume_from_checkpoint=any(Path(checkpoints).glob("checkpoint-*")))
    metrics = trainer.evaluate()
    for source in sources:
        print(f"validation loss on {source}: {metrics[f'eval_{source}_loss']:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
