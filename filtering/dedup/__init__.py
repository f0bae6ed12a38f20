"""Text that occurs twice: within the corpus, or in an evaluation too."""
