"""SQLAlchemy and Alembic on psycopg2: reflection, a migration under an advisory lock, and the ORM."""
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy.ext.automap import automap_base
from sqlalchemy.orm import Session, joinedload

from transcript import DATABASE, HOST, PASSWORD, PORT, USER, show

engine = sa.create_engine(f"postgresql+psycopg2://{USER}:{PASSWORD}@{HOST}:{PORT}/{DATABASE}", future=True)


def reflect():
    inspector = sa.inspect(engine)
    show("schemas", inspector.get_schema_names())
    show("sequences", sorted(inspector.get_sequence_names()))
    show("enums", inspector.get_enums())
    for table in sorted(inspector.get_table_names()):
        for part in ("columns", "pk_constraint", "foreign_keys", "indexes", "unique_constraints", "check_constraints",
                     "table_comment"):
            show(f"{table} {part}", getattr(inspector, "get_" + part)(table))


def migrate():
    before = sa.MetaData()
    before.reflect(engine)
    with engine.connect() as db, engine.connect() as rival:
        show("lock", [each.scalar(sa.text("SELECT pg_try_advisory_lock(42)")) for each in (db, rival)])
        db.commit()
        context = MigrationContext.configure(db, opts={"compare_type": True})
        change = Operations(context)
        change.add_column("account", sa.Column("email", sa.String(80), server_default="none", nullable=False))
        change.alter_column("entry", "amount", type_=sa.BigInteger, new_column_name="cents")
        change.create_unique_constraint("one_name", "account", ["name"])
        change.drop_index("account_by_name")
        db.commit()
        show("differences", sorted(each[0] for each in compare_metadata(context, before)))
        show("still locked", rival.scalar(sa.text("SELECT pg_try_advisory_lock(42)")))
        show("unlock", db.scalar(sa.text("SELECT pg_advisory_unlock(42)")))
        show("free", rival.scalar(sa.text("SELECT pg_try_advisory_xact_lock(42)")))


def use_orm():
    base = automap_base()
    base.prepare(autoload_with=engine)
    account, entry = base.classes.account, base.classes.entry
    with Session(engine) as session:
        session.add_all(account(id=key, name=f"n{key}", entry_collection=[entry(cents=key), entry(cents=10)])
                        for key in range(1, 6))
        session.commit()
        found = session.query(account).options(joinedload(account.entry_collection)).order_by(account.name).limit(3)
        show("joined", [(each.name, sorted((row.id, row.cents) for row in each.entry_collection)) for each in found])
        session.get(account, 2, with_for_update=True).balance = 7
        session.delete(session.get(account, 3))
        session.commit()
        show("totals", session.query(sa.func.sum(account.balance), sa.func.count()).join(entry).one())


for step in (reflect, migrate, reflect, use_orm):
    step()
