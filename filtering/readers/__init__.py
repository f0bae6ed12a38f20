"""From the user's paths to batches of documents."""
