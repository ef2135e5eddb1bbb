"""A ledger in memory, for checking a study against its stored results without changing them."""

from pathlib import Path

import optuna
import sqlalchemy

from .ledger import Ledger


class LedgerCopy(Ledger):
    """A copy of the Optuna study `name` at `url`. It is empty if that study does not exist."""

    def _open_study(self) -> optuna.Study:
        memory_storage = optuna.storages.InMemoryStorage()
        if _has_optuna_tables(self._url):
            source = optuna.storages.RDBStorage(self._url, skip_table_creation=True)
            try:
                if self.name in optuna.get_all_study_names(source):
                    optuna.copy_study(
                        from_study_name=self.name, from_storage=source, to_storage=memory_storage
                    )
            finally:
                source.remove_session()
                source.engine.dispose()
        return optuna.create_study(
            storage=memory_storage, study_name=self.name, direction="maximize", load_if_exists=True
        )

    def copy_search(self, search: optuna.Study, name: str) -> None:
        """Do nothing: no dashboard reads this ledger."""

    def close(self) -> None:
        """Do nothing: the source was closed once it was copied."""


def _has_optuna_tables(url: str) -> bool:
    """Opening an `RDBStorage` would create its tables, and connecting an SQLite file."""
    engine = sqlalchemy.create_engine(url)
    try:
        if engine.name == "sqlite" and not Path(engine.url.database or "").is_file():
            return False
        return sqlalchemy.inspect(engine).has_table("studies")
    finally:
        engine.dispose()
