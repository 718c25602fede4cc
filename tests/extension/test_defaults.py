"""An INSERT does not show which column it left out, so a legacy DEFAULT must not hide its value."""

import pytest

from extension.helpers import MARKED, Pair, pgp

NEW_ALONE = "INSERT INTO t (id, sealed) VALUES (3, {copy_x})"
BOTH = "INSERT INTO t (id, legacy, sealed) VALUES (3, {source_y}, {copy_x})"


@pytest.mark.parametrize("default", ["''", pgp("none")])
def test_the_given_value_wins_even_over_a_default_that_does_not_convert(keys, default):
    pair = Pair(keys)
    pair.conn.execute(f"ALTER TABLE t ALTER legacy SET DEFAULT {default}")
    assert pair.outcome(NEW_ALONE, 3) == ("x", "x")
    assert pair.outcome(BOTH, 3) == ("y", "y")


def test_a_default_that_varies_and_does_not_convert_refuses(keys):
    pair = Pair(keys)
    pair.conn.execute("ALTER TABLE t ALTER legacy SET DEFAULT gen_random_bytes(8)")
    assert pair.outcome(NEW_ALONE, 3) == "09000"


def test_a_value_that_does_not_convert_is_not_taken_for_the_default(keys):
    pair = Pair(keys)
    pair.conn.execute(f"ALTER TABLE t ALTER legacy SET DEFAULT {pgp('none')}")
    pair.run("INSERT INTO t (id, legacy, sealed) VALUES (3, 'junk', {copy_x})")
    pair.conn.execute("ALTER TABLE t DISABLE TRIGGER USER; UPDATE t SET legacy = NULL")
    assert pair.read(3) == (None, MARKED)


@pytest.mark.parametrize("own", ["DROP DEFAULT", f"SET DEFAULT {pgp('low')}"])
def test_a_parents_default_counts_in_a_partition_that_has_another(keys, own):
    pair = Pair(keys, partitioned=True)
    pair.conn.execute(f"ALTER TABLE t ALTER legacy SET DEFAULT {pgp('none')}")
    pair.conn.execute(f"ALTER TABLE low ALTER legacy {own}")
    assert pair.outcome(NEW_ALONE, 3) == ("x", "x")
    assert pair.outcome(BOTH, 3) == ("y", "y")


def test_a_role_without_the_grant_is_refused_where_the_default_would_win(keys):
    pair = Pair(keys)
    pair.conn.execute(f"ALTER TABLE t ALTER legacy SET DEFAULT {pgp('none')}")
    pair.conn.execute("GRANT ALL ON t TO pg_monitor; SET ROLE pg_monitor")
    copy = "INSERT INTO t (id, sealed) SELECT 3, sealed FROM t WHERE id = 1"
    assert pair.outcome(copy, 3) == "42501"


def test_a_closed_column_takes_a_changed_clone_beside_another_trigger(keys):
    pair = Pair(keys, "closed")
    pair.conn.execute(
        """CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
        CREATE TRIGGER pass BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION pass()"""
    )
    assert pair.outcome(BOTH, 3) == ("y", "y")
