# A word-level vocabulary for Python without its comments and docstrings.
name: python
sources:
  - {name: code, path: "data/python/**/*.py", document_per: file}
tokenizer:
  train:
    model: words
    steps: [python_words]
    layout_tokens: true # <TAB> and <NEWLINE>
    min_frequency: 10 # rarer words become <UNK>
    vocab_size: 1M # only a ceiling
    special_tokens: ["<PAD>", "<UNK>", "<FILESEP>"]
    sample_bytes: null
output:
  path: out/python-words
  begin_token: "<FILESEP>"
