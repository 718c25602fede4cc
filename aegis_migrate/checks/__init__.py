"""What stands in a migration's way, as findings with remedies. A check changes nothing."""
