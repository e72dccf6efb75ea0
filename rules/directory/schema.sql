CREATE TABLE tenant (
  name text PRIMARY KEY,
  source text NOT NULL CHECK (source IN ('shared', 'dedicated'))
);

CREATE TABLE invoice (
  tenant text NOT NULL REFERENCES tenant,
  number integer NOT NULL,
  total numeric(12, 2) NOT NULL,
  PRIMARY KEY (tenant, number)
);
