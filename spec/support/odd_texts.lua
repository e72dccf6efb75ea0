-- Texts that would end a string, a name, a comment, an array or a format if they were written out unescaped.
return {
  "a'b\"c\\ %s %1 $1 $$ --\n/*;", "'", '"', "\\", "\\'", "NULL", "DEFAULT", "", " ", "{a,b}", "$2", "%", "-1", "1", "e",
  "'); DROP TABLE t; --", "*/ OR true /*", "\n OR true --", "é\r\n", "'\n'", "${1 + 1}",
  "/* SHARDINGSPHERE_HINT: DATA_SOURCE_NAME=ds_1 */",
}
