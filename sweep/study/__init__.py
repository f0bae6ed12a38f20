"""The stored study: its files, their types, when they hold, and their migrations."""
