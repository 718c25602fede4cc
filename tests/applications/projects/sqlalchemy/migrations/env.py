from alembic import context
from models import Base, engine

with engine.begin() as connection:
    context.configure(
        connection=connection,
        target_metadata=Base.metadata,
        include_schemas=True,
    )
    context.run_migrations()
