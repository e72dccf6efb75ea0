"""What the Python programs share: the server to use, and how they print what they see."""
import datetime
import decimal
import os
import uuid

HOST, PORT, USER, PASSWORD, DATABASE = (
    os.environ[name] for name in ("PGHOST", "PGPORT", "PGUSER", "PGPASSWORD", "PGDATABASE"))

# The values of a row of `sample`, after its id.
SAMPLE = (True, 0.1, decimal.Decimal("-12.340"), "it's ü", b"\0\xff\\", datetime.date(2024, 2, 29),
          datetime.datetime(2024, 2, 29, 1, 2, 3, 456, datetime.timezone.utc), uuid.UUID(int=7), '{"a": [1]}',
          [1, None, 3], "glad")
# A client cancels once this finds its statement running.
SLEEPERS = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"


def show(label, value):
    print(f"{label}: {value!r}", flush=True)
