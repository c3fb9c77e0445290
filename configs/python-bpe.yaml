# Character-level BPE on formatted Python, with <INDENT> and <NEWLINE> tokens. Needs shardmill's `code` extra.
name: python
sources:
  - {name: code, path: "data/python/**/*.py", document_per: file}
tokenizer:
  train:
    model: characters
    steps: [python_format, python_layout]
    vocab_size: 5000
    character_coverage: 1.0
    special_tokens: ["<pad>", "<unk>", "<s>", "</s>"]
output:
  path: out/python-bpe
