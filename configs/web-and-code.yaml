# 10B shuffled tokens, 70% web and 30% code, under a tokenizer trained on the same mixture.
name: mix
sources:
  - {name: web, hub: HuggingFaceFW/fineweb-edu, config: sample-10BT, id_column: id, weight: 0.7}
  - {name: code, path: s3://my-bucket/code/*.parquet, column: content, weight: 0.3, max_epochs: 2}
holdout: {share: 0.005, max_tokens: 10M}
tokenizer:
  train: {vocab_size: 65536}
output:
  path: s3://my-bucket/tokens/mix
  total_tokens: 10B
