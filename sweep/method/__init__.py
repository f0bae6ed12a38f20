"""The method, as arithmetic on plain values. Nothing here reads a file, starts a process or trains a model."""
