-- The default of `pg.NULL`. As in pgmoon it is a table, which applications compare by identity.
return { "NULL" }
