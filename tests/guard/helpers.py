import psycopg

PLAIN = {"legacy.form": "plain", "legacy.secret": None}


def plain(column="pii", **fields):
    return PLAIN | {"column": column} | fields


def outcome(conn, statement, params=None):
    """The rows that a statement gives, or its SQLSTATE."""
    try:
        with conn.transaction():
            cursor = conn.execute(statement, params)
            return cursor.fetchall() if cursor.description else None
    except psycopg.Error as error:
        return error.sqlstate


def write(conn, id, plaintext, key="pii"):
    query = "INSERT INTO player (id, pii_aegis) VALUES (%s, aegis_encrypt(%s, %s))"
    return outcome(conn, query, (id, plaintext, key))


def plan_of(conn, query, params=None):
    return "\n".join(row[0] for row in conn.execute(f"EXPLAIN {query}", params))


def has_icu(db):
    return db.one("SELECT true FROM pg_collation WHERE collname = 'und-x-icu'")


def problems(project, *options):
    checks = project.run("doctor", "--json", *options, expect=None).json["checks"]
    return {each["name"]: each for each in checks if each["status"] == "problem"}
