"""The keyring, and the providers of its root key."""
