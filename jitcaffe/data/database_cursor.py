"""The records of a Data layer, from any position on."""

from jitcaffe.data.backends import Record
from jitcaffe.data.database import Cursor, Database
from jitcaffe.data.position import DataPosition, Shard


class DatabaseCursor:
    def __init__(self, database: Database, position: DataPosition, shard: Shard) -> None:
        self.position = position
        self._shard = shard
        self._record_count = database.count or 0
        first_key, skip_count = _locate_record(database, position)
        self._cursor = Cursor(database, skip_count + shard.rank, shard.rank_count, first_key)

    def take(self, count: int) -> list[Record]:
        records = self._cursor.take(count)
        rank, rank_count = self._shard
        record_index = self.position.record_index + count * rank_count
        last_key = records[-1][0]
        self.position = DataPosition(self.position.seed, record_index, rank_count - rank, last_key, self._record_count)
        return records


def _locate_record(database: Database, position: DataPosition) -> tuple[bytes, int]:
    """A key, and the number of records between it and `position`."""
    if not position.key:
        return b"", position.record_index
    if position.record_count == (database.count or 0):
        [(found_key, _)] = Cursor(database, first_key=position.key).take(1)
        if found_key == position.key:
            return position.key, position.offset
    # The database has changed. Counting from its start keeps parallel databases, such as images and labels, aligned.
    record_count = database.count or sum(1 for _ in database)
    return b"", position.record_index % record_count
