"""From the trials that the search asks for to their results."""
