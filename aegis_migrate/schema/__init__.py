"""A migrated column: its names, where its migration stands, and our objects on it."""
