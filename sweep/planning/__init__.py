"""From a scored corpus to arms, a ladder and an audit. Nothing here trains."""
