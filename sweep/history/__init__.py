"""Training runs that were made elsewhere: read from a table, and turned into results."""
