# The shape of Olmo 3's web data: topics have shares of their own, and within each the better pages come more often.
name: olmo3
sources:
  - name: web
    path: data/web/ # with the columns text, topic and quality
    group_by: topic
    rank_by: quality
    repeat: >-
      CASE WHEN percentile > 0.95 THEN 7 WHEN percentile > 0.8 THEN 3 WHEN percentile > 0.6 THEN 1.5
      WHEN percentile > 0.4 THEN 0.5 ELSE 0 END
  - {name: papers, path: data/papers/}
holdout: {share: 0.005, max_tokens: 1M}
phases:
  - name: pretrain
    tokens: 6T
    weights: {web/science: 25, web/software: 15, web/adult: 0, web: 45, papers: 15} # `web` is the other topics
tokenizer: {train: {vocab_size: 100_000}}
output: {path: out/olmo3, trainer: olmo-core}
