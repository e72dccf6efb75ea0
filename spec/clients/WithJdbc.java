import java.math.BigDecimal;
import java.sql.*;
import java.time.*;
import java.util.*;

/** The JDBC driver: parameters, transactions, batches, DatabaseMetaData and a cancel. */
public class WithJdbc {
  interface Work { void run() throws Exception; }

  static Connection connect(String options) throws SQLException {
    Map<String, String> env = System.getenv();
    String url = "jdbc:postgresql://%s:%s/%s?%s"
        .formatted(env.get("PGHOST"), env.get("PGPORT"), env.get("PGDATABASE"), options);
    return DriverManager.getConnection(url, env.get("PGUSER"), env.get("PGPASSWORD"));
  }

  static void show(String label, Object... values) {
    System.out.println(label + ": " + Arrays.deepToString(values));
  }

  static void showRows(String label, ResultSet rows) throws SQLException {
    while (rows.next()) {
      Object[] row = new Object[rows.getMetaData().getColumnCount()];
      for (int i = 0; i < row.length; i++) row[i] = rows.getObject(i + 1);
      show(label, row);
    }
  }

  static void failing(String label, Work work) throws Exception {
    try {
      work.run();
    } catch (SQLException error) {
      show(label, error.getSQLState(), error.getMessage());
      return;
    }
    throw new AssertionError(label + " did not fail");
  }

  static PreparedStatement bind(PreparedStatement statement, Object... values) throws SQLException {
    for (int i = 0; i < values.length; i++) statement.setObject(i + 1, values[i]);
    return statement;
  }

  // From its fifth run a statement is named, and its results are binary.
  static void parameters(Connection db) throws Exception {
    var insert = db.prepareStatement("INSERT INTO sample VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?::jsonb, ?, ?::mood)");
    var select = db.prepareStatement("SELECT * FROM sample WHERE id = ?");
    var list = db.prepareStatement("SELECT id, price, at FROM sample WHERE id = ANY(?) ORDER BY id DESC LIMIT ?");
    for (long id = 0; id < 7; id++) {
      bind(insert, id, true, 0.1, new BigDecimal("-12.340"), "it's", new byte[] {0, -1}, LocalDate.of(2024, 2, 29),
          OffsetDateTime.parse("2024-02-29T01:02:03.456Z"), new UUID(0, 7), "{\"a\": [1]}", new int[] {1, 3}, "glad")
          .executeUpdate();
      showRows("point", bind(select, id).executeQuery());
      showRows("list", bind(list, new long[] {0, 1, id}, 2).executeQuery());
    }
    var untyped = db.prepareStatement("UPDATE sample SET day = ? WHERE id = ?").getParameterMetaData();
    show("types", untyped.getParameterTypeName(1), untyped.getParameterTypeName(2));
  }

  static void batches(Connection db) throws Exception {
    var insert = db.prepareStatement("INSERT INTO account VALUES (?, ?, 100)");
    for (int id = 1; id <= 6; id++) bind(insert, id, "n" + id).addBatch();
    show("batch", insert.executeBatch());
    for (int id : new int[] {7, 8, 1, 9}) bind(insert, id, "x").addBatch();
    failing("failed batch", insert::executeBatch);
    var keyed = db.prepareStatement("INSERT INTO entry (account_id) VALUES (?)", Statement.RETURN_GENERATED_KEYS);
    for (int id = 1; id <= 3; id++) bind(keyed, id).addBatch();
    keyed.executeBatch();
    showRows("keys", keyed.getGeneratedKeys());
    try (Connection rewriting = connect("reWriteBatchedInserts=true")) {
      var many = rewriting.prepareStatement("INSERT INTO entry (account_id, amount) VALUES (?, ?)");
      for (int i = 0; i < 300; i++) bind(many, 1 + i % 6, i).addBatch();
      many.executeBatch();
    }
    showRows("entries", db.createStatement().executeQuery("SELECT count(*), sum(amount), max(id) FROM entry"));
  }

  static void transactions(Connection db) throws Exception {
    var move = db.prepareStatement("UPDATE account SET balance = balance + ? WHERE id = ?");
    db.setTransactionIsolation(Connection.TRANSACTION_REPEATABLE_READ);
    db.setAutoCommit(false);
    bind(move, -30, 1).execute();
    Savepoint savepoint = db.setSavepoint();
    bind(move, 500, 3).execute();
    failing("overdrawn", bind(move, -500, 4)::execute);
    db.rollback(savepoint);
    bind(move, 30, 2).execute();
    db.commit();
    show("deleted", db.createStatement().executeUpdate("DELETE FROM account"));
    db.rollback();
    db.setReadOnly(true);
    var paged = db.createStatement();
    paged.setFetchSize(2);
    showRows("balance", paged.executeQuery("SELECT id, balance FROM account ORDER BY id"));
    failing("read only", bind(move, 1, 1)::execute);
    db.rollback();
    show("session", db.getTransactionIsolation(), db.getSchema(), db.isValid(0));
  }

  static void metadata(Connection db) throws Exception {
    DatabaseMetaData meta = db.getMetaData();
    show("server", meta.getDatabaseProductVersion(), meta.getMaxTableNameLength(), meta.getSQLKeywords().length());
    showRows("schema", meta.getSchemas());
    showRows("table", meta.getTables(null, null, "%", new String[] {"TABLE", "INDEX", "SEQUENCE", "VIEW"}));
    showRows("column", meta.getColumns(null, "public", "%", "%"));
    showRows("function", meta.getFunctions(null, "public", "%"));
    showRows("type", meta.getUDTs(null, "public", "%", null));
    for (String table : List.of("account", "entry", "currency", "memo")) {
      showRows("primary key", meta.getPrimaryKeys(null, "public", table));
      showRows("imported key", meta.getImportedKeys(null, "public", table));
      showRows("exported key", meta.getExportedKeys(null, "public", table));
      showRows("identifier", meta.getBestRowIdentifier(null, "public", table, 0, false));
      showRows("privilege", meta.getTablePrivileges(null, "public", table));
      ResultSet indexes = meta.getIndexInfo(null, "public", table, false, true);
      while (indexes.next()) show("index", indexes.getString("INDEX_NAME"), indexes.getString("COLUMN_NAME"));
    }
    var types = new TreeSet<String>();
    for (ResultSet rows = meta.getTypeInfo(); rows.next();) types.add(rows.getString("TYPE_NAME"));
    show("types", types.subSet("account", "f"));
    var columns = db.prepareStatement("SELECT id, amount AS sum FROM entry").getMetaData();
    for (int i = 1; i <= 2; i++) {
      show("result", columns.getColumnLabel(i), columns.getColumnType(i), columns.getTableName(i),
          columns.isNullable(i), columns.isAutoIncrement(i));
    }
  }

  static void cancel(Connection db) throws Exception {
    var sleeper = bind(db.prepareStatement("SELECT pg_sleep(?) FROM account"), 600);
    new Thread(() -> {
      try (Connection watcher = connect("")) {
        var sleepers = watcher.prepareStatement(
            "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()");
        while (!sleepers.executeQuery().next()) Thread.yield();
        sleeper.cancel();
      } catch (SQLException error) {
        throw new RuntimeException(error);
      }
    }).start();
    failing("cancel", sleeper::execute);
    showRows("after cancel", db.createStatement().executeQuery("SELECT count(*) FROM account"));
  }

  public static void main(String[] arguments) throws Exception {
    try (Connection db = connect("")) {
      parameters(db);
      batches(db);
      cancel(db);
      metadata(db);
      transactions(db);
    }
  }
}
