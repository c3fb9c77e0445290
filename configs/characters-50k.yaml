# Character-level BPE on words and runs of punctuation.
name: characters
sources:
  - {name: text, path: data/text.txt} # one document on each line
tokenizer:
  train:
    model: characters
    vocab_size: 50000
    special_tokens: ["<unk>", "<s>", "</s>"]
    alphabet_limit: 8000
    # For a tokenizer in SentencePiece's style, use these in place of the two lines above:
    #   special_tokens: ["<pad>", "<unk>", "<s>", "</s>"]
    #   character_coverage: 0.9999
    #   mark_word_starts: true     # decoding restores the spaces
    #   lowercase: true
output:
  path: out/characters-50k
