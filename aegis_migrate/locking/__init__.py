"""How we take locks and wait for others, so that the application does not wait for us."""
