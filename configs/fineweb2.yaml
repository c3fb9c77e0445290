# The shape of FineWeb2: duplicates are removed, and then each page comes back by how many there were.
# For the published data, which is deduplicated already, remove `dedup` and write minhash_cluster_size - 1 for duplicates.
name: fineweb2
sources:
  - name: web
    path: data/web/ # with the columns text, language and url
    group_by: language
    keep_columns: [url]
    repeat: >-
      CASE WHEN duplicates >= 999 THEN 1 WHEN duplicates >= 99 THEN 8 WHEN duplicates >= 4 THEN 5
      WHEN duplicates >= 2 THEN 3 ELSE duplicates + 1 END
dedup: {method: minhash, threshold: 0.75}
holdout: {share: 0.005, max_tokens: 1M}
tokenizer: {train: {vocab_size: 256_000}}
output: {path: out/fineweb2}
