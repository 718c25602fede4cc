"""What the Django fields need beyond a field's own methods. Read patches.py first."""
