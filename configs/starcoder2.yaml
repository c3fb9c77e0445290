# The shape of StarCoder2's data: a repository is one document, and some of its files have their middles moved.
name: starcoder2
sources:
  - name: code
    path: data/stack/ # with the columns content, repo, path and blob_id
    column: content
    id_column: blob_id
    join: {by: repo, order_by: path, header: "<repo_name>{repo}", each: "<file_sep>{path}\n{content}"}
    fim: {rate: 0.25, spm_rate: 0.5, prefix: "<fim_prefix>", suffix: "<fim_suffix>", middle: "<fim_middle>"}
dedup: minhash
holdout: {share: 0.005}
tokenizer:
  train:
    vocab_size: 49152
    special_tokens: ["<|endoftext|>", "<repo_name>", "<file_sep>", "<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
output: {path: out/starcoder2, begin_token: null, end_token: eos}
