"""Choose what an appended log holds out, among the targets that no earlier data trained on."""

import duckdb
import numpy as np

from ...dataset import TEST, TRAIN, VALIDATION, Dataset
from ...hashing import key_of, uniforms
from ..appending import held_out_size, is_increment

UNTRAINED = "untrained"
"""The table of those targets. A new one has no `earlier_split`."""


class Untrained:
    """This finds the targets of the view `numbered` that are new or were held out. A copy is not new."""

    def __init__(self, db: duckdb.DuckDBPyConnection, earlier: Dataset, logged: bool, no_test: bool) -> None:
        self._db, self._earlier, self._splits = db, earlier, 1 if no_test else 2
        targets = f"""
            SELECT "user", item, time, row, earlier_split FROM numbered
            WHERE "user" IS NOT NULL AND item IS NOT NULL AND time IS NOT NULL {"AND request = row" if logged else ""}
        """
        known = f"FROM ({targets}) WHERE earlier_split IS NOT NULL"
        db.execute(f"""
            CREATE TABLE {UNTRAINED} AS {known} AND earlier_split != {TRAIN} UNION ALL
            FROM (FROM ({targets}) WHERE earlier_split IS NULL) ANTI JOIN ({known}) USING ("user", item, time)
        """)
        self.count, self.new = self._counts()
        self.total = self.new + db.sql(f"SELECT count(*) {known}").fetchall()[0][0]

    def _counts(self) -> tuple[int, int]:
        ((count, held),) = self._db.sql(f"SELECT count(*), count(earlier_split) FROM {UNTRAINED}").fetchall()
        return count, count - held

    def drop_backfill(self) -> None:
        """Forget the new targets from before the held-out period of a split by time. They can only train."""
        begin = f"SELECT min(time) FROM {UNTRAINED} WHERE earlier_split IS NOT NULL"
        self._db.execute(f"DELETE FROM {UNTRAINED} WHERE time < ({begin})")
        self.count, self.new = self._counts()

    @property
    def is_increment(self) -> bool:
        """Tell whether there are so few new targets that less than usual is held out."""
        return is_increment(self.new, self.total)

    @property
    def size(self) -> int:
        """Say how many targets each held-out split of an increment takes."""
        return held_out_size(self.new, self.total, self._earlier.schema.objective)

    def levels(self, size: float) -> list[float]:
        """Return the two quantiles of these targets' times that leave up to `size` to each held-out split."""
        share = min(size / self.count, 1 / self._splits)
        return [max(1 - 2 * share, 0), 1 - share]

    def last_splits(self, users: int, seed: int) -> np.ndarray:
        """Return the split of each user's last target. All that comes before it trains.

        A fifth of the new targets are held out, each the last of a random user. Users with nothing new keep theirs
        held out as far as the splits need more.
        """
        query = f'SELECT "user", count_if(earlier_split IS NULL)::BIGINT FROM {UNTRAINED} GROUP BY ALL ORDER BY 1'
        user, new = map(np.asarray, self._db.sql(query).to_arrow_table().columns)
        order = np.argsort(uniforms(key_of(seed, "held out", self._earlier.generation), user))
        active, idle = user[order][new[order] > 0], user[order][new[order] == 0]
        first = -(-self.new * self._splits // 10)
        chosen = np.concatenate([active[:first], idle, active[first:]])[: self._splits * self.size]
        splits = np.full(users, TRAIN, np.int8)
        # A user stays on one side from day to day, so that no test target has ever chosen a model.
        tested = uniforms(key_of(seed, "test"), chosen) < 1 - 1 / self._splits
        splits[chosen] = np.where(tested, TEST, VALIDATION)
        return splits
