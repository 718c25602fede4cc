"""A class for each job, with its SQL, its conversion and how its run ends. See base.py."""
