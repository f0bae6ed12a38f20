"""What is written from a corpus: tokens for the proxies, and the export."""
