"""Time zones that are named after a time of day, as in `04:28 PST` or `04:28 Europe/Paris`."""

import datetime
import functools
import zoneinfo

import polars as pl

from jaxdomain.config.durations import HOUR

# Names that stand for several zones in common use are not here: AST, BST, CST, CDT, GST, IST, SST.
_HOURS_AHEAD = {
    **dict(Z=0, UT=0, UTC=0, GMT=0),
    **dict(HST=-10, AKST=-9, AKDT=-8, PST=-8, PDT=-7, MST=-7, MDT=-6, EST=-5, EDT=-4, NST=-3.5, NDT=-2.5, BRT=-3),
    **dict(WET=0, WEST=1, CET=1, CEST=2, MEZ=1, MESZ=2, EET=2, EEST=3, MSK=3, WAT=1, CAT=2, SAST=2, EAT=3),
    **dict(PKT=5, WIB=7, HKT=8, SGT=8, JST=9, KST=9),
    **dict(AWST=8, ACST=9.5, ACDT=10.5, AEST=10, AEDT=11, NZST=12, NZDT=13),
}
_NAMED = (
    r"(?i)(?<clock>[0-9]:[0-9]{2}(?:[.,][0-9]+)?(?:\s*[ap]\.?m\b\.?)?(?:\s*[+-][0-9]{2}:?[0-9]{2})?)"
    r"\s*\(?(?<name>[a-z]+(?:/[\w+-]+)+|[b-oq-z][a-z]{0,4}|[ap][a-ln-z][a-z]{0,3}|[ap]m[a-z]+)\)?(?<year>\s+[0-9]{4})?$"
)


def zone_names(text: pl.Series) -> pl.Series:
    """The name of each time's zone, or null. AM and PM are none."""
    return text.str.extract_groups(_NAMED).struct.field("name").alias("")


def without_zone_names(text: pl.Series) -> pl.Series:
    return text.str.replace(_NAMED, "${clock}${year}")


def to_utc(local: pl.Expr, zone: str) -> pl.Expr:
    """From microseconds on a zone's clocks. A repeated hour is its first, and a skipped one is null."""
    zoned = local.cast(pl.Datetime("us")).dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")
    return zoned.dt.epoch("us")


def named_to_utc(local: pl.Expr, name: str, time_zone: str | None) -> pl.Expr:
    """From microseconds in the zone of this name. They are null unless the name, or the config's zone, settles it."""
    if "/" in name:
        return to_utc(local, name) if name in _known_zones() else pl.lit(None, pl.Int64)
    name = name.upper()
    own = {} if time_zone is None else _offsets_by_name(time_zone)
    if name in own:
        return local - own[name]
    if name in _HOURS_AHEAD:
        return local - round(_HOURS_AHEAD[name] * HOUR)
    is_all_year_name = name in {each[0] + "T" for each in own}  # as PT is for PST and PDT
    has_no_names = not any(map(str.isalpha, own))
    if time_zone is not None and (is_all_year_name or has_no_names):
        return to_utc(local, time_zone)
    return pl.lit(None, pl.Int64)


@functools.cache
def _known_zones() -> set[str]:
    return zoneinfo.available_timezones()


def _offsets_by_name(zone: str) -> dict[str, int]:
    """The microseconds by which a zone is ahead of UTC, under its names in winter and in summer."""
    offsets = {}
    for month in (1, 7):
        time = datetime.datetime(2024, month, 1, tzinfo=zoneinfo.ZoneInfo(zone))
        offsets[str(time.tzname())] = (time.utcoffset() or datetime.timedelta()) // datetime.timedelta(microseconds=1)
    return offsets
