CREATE TYPE mood AS ENUM ('sad', 'fine', 'glad');
CREATE TABLE currency (code char(3) PRIMARY KEY);
CREATE TABLE account (
  id integer PRIMARY KEY,
  name varchar(40) NOT NULL,
  balance numeric(12, 2) NOT NULL DEFAULT 0 CONSTRAINT solvent CHECK (balance >= 0)
);
CREATE INDEX account_by_name ON account (name);
COMMENT ON TABLE account IS 'who owns what';
COMMENT ON COLUMN account.name IS 'as on the card';
CREATE TABLE entry (
  id bigserial PRIMARY KEY,
  account_id integer NOT NULL REFERENCES account ON DELETE CASCADE,
  code char(3) REFERENCES currency,
  amount integer
);
CREATE TABLE sample (
  id bigint PRIMARY KEY, flag boolean, ratio float8, price numeric, label text, bytes bytea, day date, at timestamptz,
  token uuid, doc jsonb, numbers integer[], mood mood
);
CREATE TABLE memo (id serial PRIMARY KEY, body text UNIQUE);
