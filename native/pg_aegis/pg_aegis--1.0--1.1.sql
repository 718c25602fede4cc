\echo Use "ALTER EXTENSION pg_aegis UPDATE TO '1.1'" to load this file. \quit

-- Version 1.1 changes only the library, which also works under the SQL objects of 1.0.
