# DCLM's fastText probability. Its baseline keeps 0.018112 and above, about a tenth of the pool.
out: runs/dclm
corpus:
  path: data
filter:
  name: dclm
  score: {column: fasttext_openhermes_reddit_eli5_vs_rw_v2_bigram_200k_train_prob}
  # The Parquet release calls that column fasttext_score. For text that has no score yet:
  # score: {fasttext: {model: openhermes_reddit_eli5_vs_rw_v2_bigram_200k_train.bin, label: hq}}
  keep: above
  thresholds: [50%, 25%, 0.018112, 5%]
budget:
  params: 1.4B
  tokens: 28B
