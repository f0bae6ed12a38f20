"""The settings of a study, and how they are read."""
