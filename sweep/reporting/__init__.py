"""Results as sentences, tables, charts, a page and MLflow runs."""
