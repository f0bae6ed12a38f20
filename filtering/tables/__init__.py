"""A table of scores for each shard, and the sums that are drawn from the tables."""
