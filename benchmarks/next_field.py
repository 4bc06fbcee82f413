"""Tasks whose label is a small field of the next event, in a log that also has a large one."""

import pathlib
from typing import NamedTuple

import polars as pl

NUM_EXAMPLES = 80_000


class NextField(NamedTuple):
    log: str
    user: str
    time: str
    fields: tuple[str, ...]
    label: pl.Expr

    def tables(self, data: pathlib.Path) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The events, set a microsecond apart, and an example just after each but a user's last.

        The users keep the split that the log's own labels give them.
        """
        log = pl.read_parquet(data / self.log / "events.parquet").rename({self.user: "user", self.time: "time"})
        apart = pl.col("time").cast(pl.Datetime("us")) + pl.duration(microseconds=pl.int_range(pl.len()).over("user"))
        events = log.sort("user", "time", maintain_order=True).select("user", apart, *self.fields)

        splits = pl.read_parquet(data / self.log / "labels.parquet").select("split", user=self.user).unique()
        cutoffs = pl.col("time") + pl.duration(microseconds=1)
        examples = events.select("user", cutoff=cutoffs, label=self.label.cast(pl.Int8).shift(-1).over("user"))
        return events, examples.drop_nulls().join(splits, on="user", maintain_order="left")


_CARDS = "birmingham_cards", "CARD NUMBER", "TRANS DATE"
_GROCERIES = "complete_journey", "household_id", "transaction_timestamp"
_PRODUCT = "product_id", "sales_value", "department"
TASKS = {
    "next_vat": NextField(
        *_CARDS, ("MERCHANT NAME", "ORIGINAL GROSS AMT", "TRANS VAT DESC"), pl.col("TRANS VAT DESC") == "VR"
    ),
    "next_brand": NextField(*_GROCERIES, (*_PRODUCT, "brand"), pl.col("brand") == "Private"),
    "next_discount": NextField(*_GROCERIES, (*_PRODUCT, "retail_disc"), pl.col("retail_disc") > 0),
}
