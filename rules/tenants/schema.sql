CREATE TABLE project (
  tenant_id integer NOT NULL,
  id integer NOT NULL,
  name text NOT NULL,
  PRIMARY KEY (tenant_id, id)
);

CREATE TABLE task (
  tenant_id integer NOT NULL,
  id integer NOT NULL,
  project_id integer,
  title text NOT NULL,
  priority integer,
  PRIMARY KEY (tenant_id, id)
);

CREATE TABLE priority (level integer PRIMARY KEY, label text NOT NULL);
