"""Corpus in, scores and tiers out. Nothing here knows of training."""
