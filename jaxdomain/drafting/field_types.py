"""The type of field that a column should be."""

from collections.abc import Mapping
from typing import NamedTuple

from jaxdomain.config.presets import MAX_SOFTMAX
from jaxdomain.drafting import words
from jaxdomain.drafting.measures import determines, roughness, scale_share
from jaxdomain.drafting.sample import Column
from jaxdomain.ingest.names import counted, fold
from jaxdomain.schema import Field


class Typed(NamedTuple):
    field: Field
    reason: str


def choose_type(column: Column) -> Typed:
    values = f"{counted(len(column.distinct), 'value')} seen, such as {column.examples}"
    if column.numbers is None:
        if column.is_wordy and _is_open_ended(column):
            return Typed(Field(type="text"), f"free text, such as {column.examples}")
        return Typed(Field(type="category"), values)
    numbers = column.numbers.drop_nulls().to_numpy()
    span = f"from {numbers.min():g} to {numbers.max():g}"
    if _holds_money(column):
        return Typed(Field(type="amount"), f"money, {span}")
    if column.is_whole and _holds_codes(column):
        return Typed(Field(type="category"), f"codes, not quantities: {values}")
    if numbers.min() < 0 and column.share(r"[.,]\d\d\D*$") > 0.5 and column.share(r"[.,]\d{3,}$") == 0:
        return Typed(Field(type="amount"), f"signed, with two decimals, {span}")
    return Typed(Field(type="number"), f"numbers {span}")


def with_scales(typed: Mapping[Column, Typed]) -> dict[Column, Typed]:
    """Makes each number `per` the category that explains most of its spread, if one does."""
    categories = [each for each in typed if typed[each].field.type == "category" and len(each.distinct) <= 500]
    scaled = dict(typed)
    for column in typed:
        if typed[column].field.type == "number" and column.numbers is not None and categories:
            shares = {category.name: scale_share(column.numbers, category) for category in categories}
            per = max(shares, key=shares.__getitem__)
            if shares[per] > 0.6:
                scaled[column] = Typed(Field(type="number", per=per), f"its scale depends on '{per}'")
    return scaled


def with_descriptions(typed: Mapping[Column, Typed]) -> dict[Column, Typed]:
    """Makes text of each long description of a catalogue's items, so that a rare item shares words with others."""
    large = [each for each in typed if typed[each].field.type == "category" and len(each.distinct) > MAX_SOFTMAX]
    described = dict(typed)
    for column in large:
        if column.is_wordy and column.share(r"\S\s+\S+\s+\S") > 0.5:  # three words or more
            codes = (each for each in large if each.is_code and determines(each.codes, column.codes) > 0.95)
            if code := next(codes, None):
                described[column] = Typed(Field(type="text"), f"describes '{code.name}', such as {column.examples}")
    return described


def _is_open_ended(column: Column) -> bool:
    """Whether new values keep coming."""
    is_often_new = (column.counts == 1).sum() >= 0.02 * column.text.count()
    return is_often_new and (len(column.distinct) > 50 or column.uniqueness > 0.5)


def _holds_money(column: Column) -> bool:
    is_flag = len(column.distinct) <= 2 and column.text.count() >= 20
    is_named = column.is_called(words.MONEY) and not column.is_called(words.NOT_MONEY)
    return column.share(r"\p{Sc}") > 0.5 or (is_named and not is_flag)


def _holds_codes(column: Column) -> bool:
    """Whether whole numbers name things, as a store's number does, and do not measure them."""
    if column.is_called("id code key"):
        return True
    if column.is_called(words.MEASURE) or column.name.lower().startswith(("num", "n_")):
        return False
    if column.is_called(f"{words.ID} {words.KIND}") or fold(column.name) in words.KIND_OR_COUNT.split():
        return True
    lengths = column.distinct.str.len_bytes().to_numpy()
    has_one_width = lengths.min() == lengths.max() >= 4 and column.uniqueness < 0.2
    return len(lengths) <= 12 or has_one_width or lengths.max() >= 13 or _has_no_order(column)


def _has_no_order(column: Column) -> bool:
    """Whether the same numbers keep coming while their neighbours do not. Round ones do so in quantities too."""
    assert column.numbers is not None
    numbers = column.numbers.drop_nulls()
    are_round = (numbers % 10).is_in([0.0, 5.0, 9.0]).sum() > 0.6 * len(numbers)
    return column.uniqueness <= 0.2 and not are_round and roughness(numbers) > 0.35
