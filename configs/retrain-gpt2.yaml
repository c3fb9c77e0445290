# GPT-2's pipeline and special token with a new vocabulary, as transformers' train_new_from_iterator gives.
name: japanese
sources:
  - {name: text, path: data/japanese.txt} # one document on each line
tokenizer:
  train:
    like: openai-community/gpt2
    vocab_size: 32768
    sample_bytes: null
    # Japanese has no spaces, so most pieces are whole clauses that occur once. The driver needs about 50 bytes for each
    # byte of distinct pieces. With less memory, lower this: the rarest are then dropped, and a warning says so.
    max_piece_bytes: 2GB
output:
  path: out/retrain-gpt2
