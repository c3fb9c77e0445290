# Extracted web text to shards, in FineWeb's manner. It needs the `models` extra.
name: web
sources:
  - name: crawl
    path: raw/*.jsonl.gz
    filters:
      - language: {keep: [en], min_score: 0.65} # FineWeb asked fastText's lid.176.bin: name it as `model`
      - gopher_repetition
      - gopher_quality
      - c4: {require_end_punctuation: false}
      - fineweb
      - mask_pii
dedup: {threshold: 0.75, scope: source} # give each crawl a source of its own
decontaminate:
  - {name: gsm8k, hub: openai/gsm8k, config: main, split: test, column: question}
holdout: {share: 0.001, max_tokens: 10M}
tokenizer: gpt2
output: {path: out}
