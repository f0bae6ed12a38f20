"""Text as tokens, and as hashes of words."""
