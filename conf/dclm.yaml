# DCLM's fastText probability. DCLM-Baseline is released at 0.018112 and above, about a tenth of its pool, so
# these shares ask whether to be stricter still. On the uncut pool, try [50%, 25%, 0.018112, 5%].
out: runs/dclm
corpus:
  path: data
filter:
  name: dclm
  score:
    column:
      field: fasttext_openhermes_reddit_eli5_vs_rw_v2_bigram_200k_train_prob
      aliases: fasttext_score  # its name in the Parquet release
  # For text that has no score yet:
  # score: {fasttext: {model: openhermes_reddit_eli5_vs_rw_v2_bigram_200k_train.bin, label: hq}}
  keep: above
  thresholds: [75%, 50%, 25%, 10%]
budget:
  params: 1.4B
  tokens: 28B
