"""psycopg 3: parameters, transactions, batches, cursors, COPY and a cancel."""
import contextlib
import threading

import psycopg
from psycopg.types.enum import EnumInfo

from transcript import DATABASE, HOST, PASSWORD, PORT, SAMPLE, SLEEPERS, USER, show


def connect():
    return psycopg.connect(host=HOST, port=PORT, user=USER, password=PASSWORD, dbname=DATABASE, autocommit=True)


@contextlib.contextmanager
def failing(label):
    try:
        yield
    except psycopg.Error as error:
        show(label, (error.sqlstate, error.diag.message_primary, error.diag.table_name, error.diag.constraint_name))
    else:
        raise AssertionError(label + " did not fail")


def balances(db):
    return db.execute("SELECT id, balance FROM account ORDER BY id").fetchall()


def parameters(db):
    for key, style in enumerate(("%t", "%b", "%s", "%s")):
        marks = [style] * 9 + ["%s", style, "%s"]
        db.execute(f"INSERT INTO sample VALUES ({', '.join(marks)})", (key, *SAMPLE))
    db.execute("INSERT INTO sample (id, label) VALUES (%s, %s)", (2 ** 40 + 1, None))
    for binary in (False, True):
        cursor = db.execute("SELECT * FROM sample WHERE id = ANY(%s) ORDER BY id", ([0, 1, 2 ** 40 + 1],), binary=binary)
        show("values", cursor.fetchall())
    show("columns", [(each.name, each.precision, each.scale) for each in db.execute("SELECT * FROM account").description])
    # The driver prepares a statement once it has run five times.
    show("points", [db.execute("SELECT id, mood FROM sample WHERE id = %s", (key % 5,)).fetchone() for key in range(9)])
    show("enum", EnumInfo.fetch(db, "mood").labels)


def batches(db):
    cursor = db.cursor()
    cursor.executemany("INSERT INTO account VALUES (%s, %s, %s)", [(key, f"n{key}", 100) for key in range(1, 7)])
    show("batch", cursor.rowcount)
    with failing("failed batch"):
        cursor.executemany("INSERT INTO account VALUES (%s, 'x')", [(7,), (8,), (1,), (9,)])
    with db.pipeline():
        added = db.execute("INSERT INTO entry (account_id, amount) VALUES (%s, 5), (%s, 6) RETURNING id", (1, 2))
        total = db.execute("SELECT count(*), sum(amount) FROM entry")
    show("pipeline", (added.fetchall(), total.fetchall(), balances(db)))
    with failing("duplicate on another node"):
        db.execute("INSERT INTO entry (id, account_id) VALUES (1, 2)")
    try:
        db.execute("INSERT INTO account (name) VALUES ('no key')")
    except psycopg.errors.NotNullViolation as error:
        show("no key", (error.diag.table_name, error.diag.column_name))


def transactions(db):
    move = "UPDATE account SET balance = balance + %s WHERE id = %s"
    with db.transaction():
        db.execute(move, (-30, 1))
        with failing("savepoint"), db.transaction():
            db.execute(move, (500, 3))
            db.execute(move, (-500, 4))
        db.execute(move, (30, 2))
    with db.transaction(force_rollback=True):
        show("deleted", db.execute("DELETE FROM account").rowcount)
        show("status", db.info.transaction_status.name)
    show("balances", balances(db))


def streams(db):
    with db.cursor().copy("COPY account (id, name) FROM STDIN") as copy:
        for key in range(10, 20):
            copy.write_row((key, "a\tb"))
    with db.cursor().copy("COPY (SELECT id, name FROM account WHERE id > 17 ORDER BY id) TO STDOUT") as copy:
        show("copy", list(copy.rows()))
    with db.transaction(), db.cursor("named") as cursor:
        cursor.execute("SELECT id FROM account WHERE id > %s ORDER BY id DESC", (12,))
        show("cursor", (cursor.fetchmany(3), cursor.fetchall()))


def cancel(db):
    def cancel_sleeper():
        with connect() as watcher:
            while not watcher.execute(SLEEPERS).fetchone()[0]:
                pass
        db.cancel()

    threading.Thread(target=cancel_sleeper, daemon=True).start()
    with failing("cancel"):
        db.execute("SELECT pg_sleep(%s) FROM account", (600,))
    show("after cancel", db.execute("SELECT count(*) FROM account").fetchone())


with connect() as connection:
    for part in (parameters, batches, transactions, streams, cancel):
        part(connection)
