CREATE TABLE note (
  id integer PRIMARY KEY,
  body text NOT NULL,
  deleted_at timestamptz
);
