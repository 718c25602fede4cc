-- Takes the schema from version 2 to 3. An earlier release would take a closed column for open.

UPDATE aegis_migrate.version SET version = 3
