# Geiping and Goldstein 2023: cut on tokens per character, and judge by masked-LM training.
out: runs/cramming
corpus:
  path: data
tokenizer: {model: wordpiece, vocab_size: 32768, lowercase: true}
filter:
  score: tokens_per_char
  thresholds: auto  # theirs was 0.25, which moves with the vocabulary
budget:
  params: 110M
  tokens: 10B
trainer:
  objective: mlm
