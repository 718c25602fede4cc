"""`apply`: brings sealed columns to what the playbook says. Read `steps.py` first."""
