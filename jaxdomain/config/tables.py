"""Where the tables are, and how to read them."""

import re
import zoneinfo
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator

from jaxdomain.config.durations import DAY, HOUR, MINUTE, SECOND
from jaxdomain.record import Record
from jaxdomain.schema import TABLE, Field, Schema

ROW_ORDER = "row-order"
ORDERS = ("day-first", "month-first", "year-first")
EPOCHS = {
    "epoch-days": DAY,
    "epoch-hours": HOUR,
    "epoch-minutes": MINUTE,
    "epoch-seconds": SECOND,
    "epoch-milliseconds": 1000,
    "epoch-microseconds": 1,
    "epoch-nanoseconds": 0.001,
}


def _encoding(value: str) -> str:
    try:
        "".encode(value)
    except LookupError:
        raise ValueError(f"'{value}' is not an encoding; common ones are utf-8, utf-16, cp1252 and latin-1") from None
    return value


def _separator(value: str) -> str:
    value = "\t" if value.lower() in ("tab", "\\t") else value
    if not value or set(value) & set('"\r\n'):
        raise ValueError("must be what stands between columns, such as ';' or '::', or the word tab")
    return value


def _time_format(value: str) -> str:
    if "%" not in value and value not in (*ORDERS, *EPOCHS, "excel"):
        raise ValueError(f"must be a pattern such as %d/%m/%Y, or one of {', '.join([*ORDERS, *EPOCHS])}, excel")
    return value


def _time_zone(value: str) -> str:
    if value not in zoneinfo.available_timezones():
        raise ValueError(f"'{value}' is not a time zone; write it like UTC or Europe/London")
    return value


class Spelling(Record):
    """How a file spells its values. Whatever is None is settled from the data, or refused if it is ambiguous."""

    encoding: Annotated[str, AfterValidator(_encoding)] = "utf-8"
    """The encoding of text files, such as cp1252 or utf-16. It is never guessed."""
    separator: Annotated[str, AfterValidator(_separator)] | None = None
    """What stands between columns. Comma, semicolon, tab and pipe are found without it."""
    quotes: Literal["doubled", "backslash", "none"] | None = None
    """How a quote is written inside a quoted cell; or none, if no cell is quoted and a quote is ordinary text."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of numbers that are written as text."""
    time_format: Annotated[str, AfterValidator(_time_format)] | None = None
    """day-first, month-first, year-first, epoch-seconds (or another unit), excel, or a pattern such as %d/%m/%Y."""
    time_zone: Annotated[str, AfterValidator(_time_zone)] | None = None
    """The zone of times that carry none, such as Europe/London. Times with a zone are converted to UTC."""
    sheet: str | None = None
    """The sheet to read, where a workbook has several."""
    skip_unreadable: bool = False
    """Leave out rows that cannot be read, and say how many, instead of stopping."""
    trim_decimals: bool = True
    """Read an id or a category of a decimal type, such as 7.00, as 7."""


class Join(Spelling):
    """A table with a row for each key, such as a product, whose columns the events may use as their own."""

    path: str | None = None
    """Its file, folder or glob."""
    key: str
    """Its column of keys."""
    column: str | None = None
    """The events' column of the same keys, if that has another name."""
    name: str | None = None
    """What it is called when a newer one is given in scoring. By default, as its file is."""
    personal: bool | None = None
    """Whether its rows tell of single users, so that no model keeps them. By default it is settled from the data."""

    @property
    def title(self) -> str:
        return self.name or name_of(self.path or self.key)

    def to_parsing(self) -> "Parsing":
        return Parsing(**{key: getattr(self, key) for key in Spelling.model_fields})


def name_of(path: str) -> str:
    """A word for a file, folder or glob."""
    stems = (re.sub(r"\W+", "_", part.partition(".")[0]).strip("_") for part in reversed(path.split("/")))
    return next(filter(None, stems), "events")


class _TableParsing(Spelling):
    columns: tuple[str, ...] | None = None
    """Names for all the columns, in order, of a file that has no header."""
    constant_user: str | None = None
    """For a log of one account with no user column: that user's id."""
    user_from_file_name: bool = False
    """For one file per account with no user column: the file's name, without its ending, is the user's id."""
    join_continued_rows: bool = False
    """Append a row whose first cell is empty to the row above, as where a description runs on."""
    time_of_day: str | None = None
    """Where the time column holds only dates: the column of times of day, such as 18:30, that go with them."""
    dates_alone: bool | None = None
    """Whether times are dates, so that an event is known only once its day ends. By default, if all are midnights."""
    id: str | None = None
    """A column that names each event. Outputs with a row for each event carry it, and tables may be keyed by it."""
    static_rows: bool = False
    """A row without a time is a standing fact of its user, as in MEDS, and goes at the start of their history."""
    id_spelling: Literal["exact", "loose"] | None = None
    """Whether ids such as 007 and 7, or AB and ab, differ or are one. By default such a pair is refused."""
    literal_ids: tuple[str, ...] = ()
    """Ids that look like a missing value, such as NA or guest, but name one user."""
    plus_sign: Literal["positive", "negative"] | None = None
    """Where some amounts have a plus sign and none a minus: negative if it marks money that goes the other way."""
    keep_copies: bool = False
    """Rows that stand in two files are two events. By default files that repeat each other are refused."""
    join: tuple[Join, ...] = ()
    """Tables to look values up in, each with a `path` and a `key`. A field may be a column of one of them."""

    @pydantic.field_validator("time_of_day", "id")
    @classmethod
    def _empty_is_none(cls, value: str | None) -> str | None:
        """A flag cannot be null, but must be able to override a saved model's key."""
        return value or None

    @property
    def supplies_user(self) -> bool:
        """Whether the log can do without a user column."""
        return self.constant_user is not None or self.user_from_file_name

    @pydantic.model_validator(mode="after")
    def _check_user(self) -> Self:
        if self.constant_user is not None and self.user_from_file_name:
            raise ValueError("set either constant_user or user_from_file_name, not both")
        return self


class TableConfig(_TableParsing):
    """One of several tables of events. The keys that it does not set are those of `events`."""

    path: str | None = None
    """A file, folder or glob."""
    user: str | None = None
    """Its user column."""
    time: str
    """Its time column."""
    fields: dict[str, Field] = pydantic.Field(default_factory=dict)
    """Its columns to learn from. Elsewhere they are called TABLE.COLUMN."""


class Parsing(_TableParsing):
    """How to read an event log."""

    tables: dict[str, TableConfig] = pydantic.Field(default_factory=dict)
    """In place of `path`, `time` and `fields`: several tables by name, whose events form one history."""

    @property
    def joins(self) -> list[Join]:
        """Of all tables, in order."""
        return [join for table in self.tables.values() or [self] for join in table.join]

    def of_table(self, name: str) -> "Parsing":
        return Parsing(**{key: getattr(self.tables[name], key) for key in _TableParsing.model_fields})


class _Located(Record):
    path: str | None = None
    """A file, folder or glob: Parquet, CSV, JSON Lines or Excel."""


class EventsConfig(Parsing, Schema, _Located):
    """The event log: where it is, what its columns mean and how to read it."""

    if TYPE_CHECKING:

        def __init__(self, **keys: Any) -> None: ...

    @property
    def source(self) -> Any:
        """What `read_events` takes."""
        return self.path or {name: table.path for name, table in self.tables.items()}

    @property
    def paths(self) -> list[str]:
        """Of all that is read."""
        others = [*(table.path for table in self.tables.values()), *(join.path for join in self.joins)]
        return [path for path in (self.path, *others) if path]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _combine_tables(cls, keys: Any) -> Any:
        """The fields of several tables are those of one log, in which an event lacks the other tables' fields."""
        if not isinstance(keys, dict) or not keys.get("tables"):
            return keys
        tables, fields = Parsing(tables=keys["tables"]).tables, {TABLE: Field(type="category")}
        for name, table in tables.items():
            for column, field in table.fields.items():
                fields[f"{name}.{column}"] = field.replace(per=field.per and f"{name}.{field.per}")
        if (
            keys.get("path")
            or keys.get("join")
            or keys.get("time", "time") != "time"
            or TABLE not in keys.get("fields", fields)
        ):
            raise ValueError("`tables` takes the place of path, time, fields and join; move those into a table")
        shared = {key: keys[key] for key in keys.keys() & _TableParsing.model_fields.keys() - {"id", "join"}}
        tables = {name: table.with_defaults(**shared) for name, table in tables.items()}
        return keys | {"tables": tables, "time": "time", "fields": fields}

    @pydantic.model_validator(mode="after")
    def _check_tables(self) -> Self:
        if len(self.paths) < max(len(self.tables), 1) + len(self.joins):
            raise ValueError("a `path` is missing; add one to `events`, or to each of its tables and joins")
        if odd := [name for name in self.tables if not re.fullmatch(r"[\w-]+", name)]:
            raise ValueError(f"name the table '{odd[0]}' with letters, digits, _ and - alone")
        paths = dict[str, str | None].fromkeys(self.tables or ["events"])
        if taken := [join.title for join in self.joins if paths.setdefault(join.title, join.path) != join.path]:
            raise ValueError(f"two tables are called '{taken[0]}'; give the join another `name`")
        if self.tables and (self.id or sum(table.id is not None for table in self.tables.values()) > 1):
            raise ValueError("set `id` in one table alone: the one whose events are scored")
        return self

    def to_schema(self) -> Schema:
        return Schema(user=self.user, time=self.time, fields=self.fields)

    def to_parsing(self) -> Parsing:
        keys = {key: getattr(self, key) for key in Parsing.model_fields}
        return Parsing.model_construct(self.model_fields_set & keys.keys(), **keys)
