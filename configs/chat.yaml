# Conversations as packed rows with loss masks, which transformers' Trainer and TRL train on as they are.
name: chat
sources:
  - {name: chat, hub: HuggingFaceTB/smoltalk, config: all, messages: messages, on_bad_rows: skip}
dedup: exact
holdout: {share: 0.005, max_tokens: 2M}
tokenizer:
  load: HuggingFaceTB/SmolLM2-135M-Instruct
output: {path: out, trainer: transformers, pack: 4096}
