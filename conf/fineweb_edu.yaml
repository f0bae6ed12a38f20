# FineWeb-Edu's educational score, from 0 to 5. Its release keeps a rounded score of 3 or more, which is 2.5 here.
out: runs/fineweb_edu
corpus:
  path: data
  source_field: dump
tokenizer: openai-community/gpt2
filter:
  score: {column: score}
  # For text that has no score yet:
  # score: {huggingface: HuggingFaceFW/fineweb-edu-classifier}
  keep: above
  thresholds: [1, 1.5, 2, 2.5, 3]
budget:
  params: 1.8B
  tokens: 28B
