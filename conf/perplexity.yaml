# Keep the text that a reference model finds likely, or the middle band that it finds neither trivial nor strange.
out: runs/perplexity
corpus:
  path: data
filter:
  score: {perplexity: openai-community/gpt2}
  # Far faster on CPUs:
  # score: {kenlm: {model: en.arpa.bin, sentencepiece: en.sp.model}}
  thresholds: [75%, 50%, 25%, {from: 25%, to: 75%}]
budget:
  params: 2.8B
  tokens: 55B
