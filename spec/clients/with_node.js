// node-postgres: parameters, transactions, batches, a cursor and a cancel.
const { Client, Query } = require("pg");
const Cursor = require("pg-cursor");

const { PGHOST: host, PGPORT: port, PGUSER: user, PGPASSWORD: password, PGDATABASE: database } = process.env;
if (!host || !port) throw new Error("set PGHOST and PGPORT");
const server = { host, port, user, password, database };
const SLEEPERS = "SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()";

const show = (label, value) => console.log(`${label}: ${JSON.stringify(value)}`);
const failure = (promise) => promise.then(
  () => { throw new Error("the statement did not fail"); },
  (error) => [error.code, error.message, error.table, error.constraint]);

async function parameters(db) {
  const text = "INSERT INTO sample VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12) RETURNING *";
  const values = [true, 0.1, "-12.340", "it's ü", Buffer.from([0, 255, 92]), "2024-02-29", new Date(1e12),
    "00000000-0000-0000-0000-000000000007", { a: [1] }, [1, null, 3], "glad"];
  for (const id of [0, 1, 2, 3]) show("stored", (await db.query({ name: "add", text, values: [id, ...values] })).rows);
  const found = await db.query("SELECT id, at FROM sample WHERE id = ANY($1) ORDER BY id LIMIT $2", [[0, 1, 3], 2]);
  show("list", [found.rows, found.fields.map((field) => [field.name, field.dataTypeID])]);
}

async function batches(db) {
  const ids = [1, 2, 3, 4, 5, 6];
  const added = await db.query("INSERT INTO account SELECT id, 'n' || id, 100 FROM unnest($1::int[]) id", [ids]);
  show("arrays", [added.command, added.rowCount]);
  const queued = ids.map((id) => db.query("INSERT INTO entry (account_id) VALUES ($1) RETURNING id", [id]));
  show("queued", (await Promise.all(queued)).map((result) => result.rows));
  const script = await db.query("DELETE FROM entry WHERE id > 2; SELECT count(*) FROM entry");
  show("script", script.map((result) => [result.command, result.rowCount, result.rows]));
  show("failed script", await failure(db.query("INSERT INTO account VALUES (8, 'x'); INSERT INTO account VALUES (1, 'x')")));
}

async function transactions(db) {
  const move = (amount, id) => db.query("UPDATE account SET balance = balance + $1 WHERE id = $2", [amount, id]);
  await db.query("BEGIN");
  await move(-30, 1);
  await move(30, 2);
  await db.query("COMMIT");
  await db.query("BEGIN");
  await move(500, 3);
  show("overdrawn", await failure(move(-500, 4)));
  show("aborted", await failure(move(1, 1)));
  show("commit", (await db.query("COMMIT")).command);
  const cursor = db.query(new Cursor("SELECT id, balance FROM account WHERE id > $1 ORDER BY id", [0]));
  show("cursor", [await cursor.read(4), await cursor.read(4)]);
  await cursor.close();
}

async function cancel(db) {
  const query = new Query("SELECT pg_sleep($1) FROM account", [600]);
  const outcome = failure(new Promise((resolve, reject) => db.query(query).on("end", resolve).on("error", reject)));
  const watcher = new Client(server);
  await watcher.connect();
  while (!(await watcher.query(SLEEPERS)).rowCount);
  await watcher.end();
  new Client(server).cancel(db, query);
  show("cancel", await outcome);
  show("after cancel", (await db.query("SELECT count(*) FROM account")).rows);
}

(async () => {
  const db = new Client(server);
  await db.connect();
  for (const part of [parameters, batches, transactions, cancel]) await part(db);
  await db.end();
})();
