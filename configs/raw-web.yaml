# A crawl to shards, in FineWeb's manner. It needs the `web` and `models` extras.
name: web
sources:
  - name: crawl
    path: crawl/*.warc.gz # or a list of them, such as warc.paths.gz
    id_column: url
    extract: resiliparse # FineWeb used trafilatura, which is ten times slower
    filters:
      - url: {block: [blocked-domains.txt]}
      - language: {keep: [en], min_score: 0.65} # FineWeb asked fastText's lid.176.bin: name it as `model`
      - gopher_repetition
      - gopher_quality
      - c4: {require_end_punctuation: false}
      - fineweb
      - mask_pii
    dedup_lines: {max_documents: 6} # as for Llama 3
    dedup_substrings: {min_bytes: 500} # as for Olmo 3
dedup: {threshold: 0.75, scope: source} # give each crawl a source of its own
decontaminate:
  - {name: gsm8k, hub: openai/gsm8k, config: main, split: test, column: question}
holdout: {share: 0.001, max_tokens: 10M}
tokenizer: gpt2
output: {path: out}
