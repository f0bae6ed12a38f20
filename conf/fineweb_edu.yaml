# FineWeb-Edu's educational score, from 0 to 5. It is released at 2.5 and above (a rounded score of 3), so these
# thresholds ask whether to be stricter still. On uncut text, try [1, 1.5, 2, 2.5, 3].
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
  thresholds: [2.75, 3, 3.25, 3.5]
budget:
  params: 1.8B
  tokens: 28B
