"""`rewrite`: DDL that moves views and functions off pgcrypto. Read script.py first."""
