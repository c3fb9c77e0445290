# The shape of SmolLM3's data: three stages, in which code and maths grow. Point the paths at your own copies.
name: smollm3
sources:
  - {name: web, path: data/fineweb-edu/}
  - {name: multilingual, path: data/fineweb-2/, group_by: language, temperature: 0.5, max_epochs: 4}
  - {name: code, path: data/stack-edu/, column: content, max_epochs: 4}
  - {name: math, path: data/finemath/, max_epochs: 4}
holdout: {share: 0.005, max_tokens: 10M}
phases:
  - {name: stable, tokens: 8T, weights: {web: 73, multilingual: 12, code: 12, math: 3}}
  - {name: quality, tokens: 2T, weights: {web: 63, multilingual: 12, code: 15, math: 10}}
  - {name: decay, tokens: 1.1T, weights: {web: 51, multilingual: 12, code: 24, math: 13}}
tokenizer: HuggingFaceTB/SmolLM3-3B
output: {path: out/smollm3}
