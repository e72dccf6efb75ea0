"""asyncpg, which describes each statement before it has values, and uses binary formats throughout."""
import asyncio
import contextlib

import asyncpg

from transcript import DATABASE, HOST, PASSWORD, PORT, SAMPLE, SLEEPERS, USER, show


@contextlib.contextmanager
def failing(label):
    try:
        yield
    except asyncpg.PostgresError as error:
        show(label, (error.sqlstate, error.message, error.table_name, error.constraint_name))
    else:
        raise AssertionError(label + " did not fail")


async def parameters(db):
    insert = await db.prepare(f"INSERT INTO sample VALUES ({', '.join(f'${n}' for n in range(1, 13))}) RETURNING *")
    show("types", [each.name for each in insert.get_parameters()])
    for key in range(4):
        show("stored", await insert.fetchrow(key, *SAMPLE))
    show("list", await db.fetch("SELECT * FROM sample WHERE id = ANY($1) ORDER BY id LIMIT $2 OFFSET $3", [0, 1, 3], 2, 1))
    show("points", [await db.fetchval("SELECT ARRAY[mood] FROM sample WHERE id = $1", key) for key in range(5)])
    show("enums", await db.fetch("SELECT mood, count(*) FROM sample WHERE mood = ANY($1) GROUP BY 1", ["glad", "sad"]))


async def batches(db):
    await db.executemany("INSERT INTO account VALUES ($1, $2, $3)", [(key, f"n{key}", 100) for key in range(1, 7)])
    with failing("failed batch"):
        await db.executemany("INSERT INTO account VALUES ($1, 'x')", [(7,), (8,), (1,), (9,)])
    show("copy", await db.copy_records_to_table("entry", records=[(1, 5), (2, 6)], columns=["account_id", "amount"]))
    show("entries", await db.fetch("SELECT * FROM entry ORDER BY id"))
    show("table rows", await db.fetch("SELECT a FROM account a WHERE id < 3 ORDER BY id"))


async def transactions(db):
    move = "UPDATE account SET balance = balance + $1 WHERE id = $2"
    async with db.transaction(isolation="repeatable_read"):
        await db.execute(move, -30, 1)
        with failing("savepoint"):
            async with db.transaction():
                await db.execute(move, 500, 3)
                await db.execute(move, -500, 4)
        await db.execute(move, 30, 2)
        show("portal", [row async for row in db.cursor("SELECT id, balance FROM account ORDER BY id", prefetch=2)])
        cursor = await db.cursor("SELECT id FROM account ORDER BY id")
        show("forward", (await cursor.forward(2), await cursor.fetch(2)))


async def changed_table(db):
    show("before", await db.fetchrow("SELECT * FROM account WHERE id = $1", 1))
    await db.execute("ALTER TABLE account ADD COLUMN note text DEFAULT 'new'")
    show("after", await db.fetchrow("SELECT * FROM account WHERE id = $1", 1))


async def cancel(pool):
    async with pool.acquire() as db:
        sleeper = asyncio.create_task(db.fetch("SELECT pg_sleep($1) FROM account", 600))
        while not await pool.fetchval(SLEEPERS):
            pass
        sleeper.cancel()
        show("cancel", await asyncio.gather(sleeper, return_exceptions=True))
        show("after cancel", await db.fetchval("SELECT count(*) FROM account"))


async def main():
    async with asyncpg.create_pool(host=HOST, port=PORT, user=USER, password=PASSWORD, database=DATABASE,
                                   min_size=1, max_size=2) as pool:
        # The pool resets the connection after each part.
        for part in (parameters, batches, transactions, changed_table):
            async with pool.acquire() as db:
                await part(db)
        await cancel(pool)


asyncio.run(main())
