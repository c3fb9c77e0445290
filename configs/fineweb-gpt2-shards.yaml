# FineWeb-Edu's 10B-token sample as GPT-2 tokens. Nothing is trained.
name: fineweb-edu
sources:
  - {name: web, hub: HuggingFaceFW/fineweb-edu, config: sample-10BT}
tokenizer:
  load: openai-community/gpt2
output:
  path: out/fineweb-gpt2
  shard_tokens: 100M
  validation_shards: 1
  dtype: uint32 # llm.c's GPT-2 loaders need `dtype: uint16`
