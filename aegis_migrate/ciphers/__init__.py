"""The envelope and the legacy forms. Nothing here knows a database."""
