# A large tokenizer in GPT-2's style, numbered as the `tokenizers` trainer numbers it.
name: fineweb-edu
sources:
  - {name: web, hub: HuggingFaceFW/fineweb-edu, config: sample-10BT, max_documents: 2M}
tokenizer:
  train:
    vocab_size: 128000
    pattern: gpt2
    id_order: huggingface
    min_frequency: 2
    special_tokens: ["<|unk|>", "<|endoftext|>"]
    roles: {unk: "<|unk|>", bos: "<|endoftext|>", eos: "<|endoftext|>", pad: "<|endoftext|>"}
    sample_bytes: null
    max_piece_bytes: 2GB # the most allowed, so that no rare piece is dropped
output:
  path: out/fineweb-edu-128k
