"""A scorer for the backtests: the share of a document's words that are among eight of the commonest in English."""

STOP_WORDS = {"the", "be", "to", "of", "and", "that", "have", "with"}


def score(text: str) -> float:
    words = text.lower().split()
    return sum(word in STOP_WORDS for word in words) / max(1, len(words))
