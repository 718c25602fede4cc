-- Takes the schema from version 1 to 2. A new database gets version 1 and then this.
UPDATE aegis_migrate.version SET version = 2
