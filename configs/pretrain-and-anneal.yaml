# A main mixture, and then a shorter one that is rich in maths. Each source has validation documents of its own.
# To add a late drop, list its source and a third phase, and run this again with --append.
name: mix
sources:
  - {name: web, hub: HuggingFaceFW/fineweb-edu, config: sample-10BT, id_column: id}
  - {name: code, path: s3://my-bucket/code/*.parquet, column: content, max_epochs: 2}
  - {name: math, hub: openbmb/UltraData-Math, config: UltraData-Math-L2-preview, column: content}
holdout: {share: 0.005, max_tokens: 10M}
phases:
  - {name: main, tokens: 9B, weights: {web: 0.8, code: 0.2}}
  - {name: anneal, tokens: 1B, weights: {web: 0.3, code: 0.2, math: 0.5}}
tokenizer:
  train: {vocab_size: 65536}
output:
  path: s3://my-bucket/tokens/phases
