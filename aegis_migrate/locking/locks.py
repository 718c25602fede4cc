"""Every lock that a step can take, in the order in which they are taken.

Each step declares which of these it takes. `plan` and the tables in docs/architecture.md are
written from those declarations.
"""

from enum import Enum
from typing import NamedTuple


class Terms(NamedTuple):
    mode: str
    on: str
    we_wait: str
    we_hold: str
    who_waits: str
    in_plan: str = (
        ""  # for a lock that the application can notice; `plan` measures EXCLUSIVE itself
    )


_BEYOND_DEADLOCK_TIMEOUT = "`deadlock_timeout` + 2 s an attempt"


class Lock(Enum):
    SETUP = Terms(
        "advisory, exclusive",
        "our schema, and then `aegis.keys`",
        "with no limit",
        "for one short transaction",
        "our other commands",
    )
    MIGRATION = Terms(
        "advisory, exclusive",
        "the migration",
        _BEYOND_DEADLOCK_TIMEOUT,
        "until the transaction commits",
        "our other commands",
    )
    WEAK = Terms(
        "SHARE UPDATE EXCLUSIVE",
        "the tables and their partitions",
        _BEYOND_DEADLOCK_TIMEOUT,
        "until the transaction commits",
        "other DDL and vacuums; autovacuum is cancelled",
    )
    FENCE = Terms(
        "advisory, exclusive",
        "the migration's workers, who take it shared for each batch",
        f"{_BEYOND_DEADLOCK_TIMEOUT}; 2 s in a task",
        "until the transaction commits",
        "our workers' writes",
    )
    EXCLUSIVE = Terms(
        "ACCESS EXCLUSIVE",
        "the tables and their partitions",
        "`lock_timeout` an attempt, for all tables together",
        "for one message: the DDL, the state and COMMIT",
        "every query of those tables, while we wait and while we hold it",
    )
    DOMAIN = Terms(
        "SHARE",
        "each table that uses a rebuilt column's domain",
        "`lock_timeout`, for the wait and the scan together",
        "for one scan, within that time",
        "writers of those tables",
    )
    VALIDATE = Terms(
        "SHARE UPDATE EXCLUSIVE",
        "one table and its partitions",
        _BEYOND_DEADLOCK_TIMEOUT,
        "for one scan",
        "other DDL, for about 50 ms: we then give way and start again, up to ten times",
        "SHARE UPDATE EXCLUSIVE for one scan. Reads and writes pass, and it gives way to DDL.",
    )
    INDEX = Terms(
        "SHARE UPDATE EXCLUSIVE",
        "one table or partition",
        "`lock_wait`, or for as long as another index is being built",
        "for one concurrent build, which outwaits older transactions, or one ANALYZE",
        "other DDL, for about 50 ms: we then give way and start again, up to ten times",
        "SHARE UPDATE EXCLUSIVE for each index build. Reads and writes pass, and it gives way to "
        "DDL. A partitioned table's index then needs ACCESS EXCLUSIVE briefly, with no scan.",
    )
    CONNECTIONS = Terms(
        "advisory, exclusive",
        "the count of free connections",
        "2 s an attempt",
        "for an instant, whenever workers start",
        "our commands on other hosts",
    )
    READ = Terms(
        "ACCESS SHARE",
        "one partition for a batch; a table and all its partitions for a scan",
        "2 s an attempt",
        "for one batch or one scan",
        "DDL that needs an exclusive lock; a scan gives way, if a connection is free to watch",
    )
    ROWS = Terms(
        "FOR NO KEY UPDATE, or FOR UPDATE if a unique index has the column or a generated one",
        "a batch of rows, with ROW EXCLUSIVE on their partition and FENCE shared",
        "not for a row, which is skipped; 200 ms for one that is never free; 1 s for the rest",
        "for one statement, which takes no more rows after 40 ms",
        "writers of those rows, DDL, and our own steps",
        "A batch of rows, for one statement. Rows that others have locked are skipped.",
    )
    VACUUM = Terms(
        "SHARE UPDATE EXCLUSIVE",
        "one table or partition",
        "not at all",
        "for one vacuum",
        "other DDL, for about 50 ms: we then give the vacuum up",
    )


# What one transaction of ddl.run takes, with and without tables.
OF_STATE_CHANGE = (Lock.MIGRATION, Lock.FENCE)
OF_DDL = (Lock.MIGRATION, Lock.WEAK, Lock.FENCE, Lock.EXCLUSIVE)
# An index of a partitioned table, and a UNIQUE constraint, end with one transaction of DDL.
OF_INDEXING = (Lock.INDEX, Lock.READ, Lock.MIGRATION, Lock.WEAK, Lock.EXCLUSIVE)
# What the engine takes. It holds the fence for an instant when a run begins and after each sweep.
OF_READING_JOB = (Lock.FENCE, Lock.CONNECTIONS, Lock.READ)
OF_WRITING_JOB = (*OF_READING_JOB, Lock.ROWS, Lock.VACUUM)
