"""Tokens in, metrics out. Nothing here imports Ray, MLflow or datasets."""
