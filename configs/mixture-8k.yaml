# A small tokenizer for a mixture of web text, PDFs, code and maths, which splits every digit.
# Ids 0-7999 are ranks, 8000-8002 are <|bos|>, <|eos|> and <|pad|>, and padding fills up to 8,192.
name: mixture
sources:
  - {name: web, hub: mlfoundations/dclm-baseline-1.0-parquet, max_documents: 75000}
  - {name: pdf, hub: HuggingFaceFW/finepdfs-edu, config: eng_Latn, max_documents: 7500}
  - &code {name: cpp, hub: openbmb/UltraData-Code, config: UltraData-Code-L2, column: content, split: cpp, max_documents: 5000}
  - {<<: *code, name: js, split: js, max_documents: 20000}
  - {<<: *code, name: py, split: py, max_documents: 20000}
  - {<<: *code, name: rust, split: rust, max_documents: 5000}
  - {name: math, hub: openbmb/UltraData-Math, config: UltraData-Math-L2-preview, column: content, max_documents: 15000}
holdout: {share: 0.005, max_tokens: 10M}
tokenizer:
  train:
    vocab_size: 8003
    pad_to_multiple_of: 256
    pattern: >-
      [^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+
    special_tokens: ["<|bos|>", "<|eos|>", "<|pad|>"]
    add_eos: true
    padding_side: left
    sample_bytes: null
output:
  path: out/mixture-8k
  begin_token: null
  end_token: "<|eos|>"
