"""The playbook: TOML to a validated model."""
