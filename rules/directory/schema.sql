CREATE TABLE invoice (
  tenant text NOT NULL,
  number integer NOT NULL,
  total numeric(12, 2) NOT NULL,
  PRIMARY KEY (tenant, number)
);
