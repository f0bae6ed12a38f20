"""A dataset on the Hugging Face Hub: its card, and its files fetched by the range."""
