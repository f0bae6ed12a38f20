"""Values inside one record: fields by dotted path, text in pieces, and partitions."""
