"""The forecast of the real run, and all that is read from it. Like `method`, it is arithmetic on plain values."""
