"""Tables, from the files that people save. The readers import pyarrow, so they load only when used."""

from fedcore.tables.column import Column
from fedcore.tables.spelling import name_key, value_key
from fedcore.tables.table import Reading, Table

__all__ = ["Column", "Reading", "Table", "name_key", "value_key"]
