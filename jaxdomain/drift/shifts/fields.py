"""Shifts of the fields, in each example's most recent events."""

import numpy as np

from jaxdomain.drift.profile import FieldCounts, FieldProfile
from jaxdomain.drift.shares import Judge, Move, against, normalize
from jaxdomain.drift.shifts.entries import RATE_MOVE, TOKEN_MOVE, Entry, missing_cause, pair, total_variation


def field_entry(name: str, old: FieldProfile, new: FieldCounts, judge: Judge) -> Entry:
    entry: Entry = {
        "missing": pair(old.missing, new.share(new.missing)),
        "unseen": pair(old.unseen, new.share(new.unseen)),
        "shift": total_variation(np.array(old.shares), normalize(new.counts)),
    }
    if new.negative is not None:
        entry["negative"] = pair(old.negative, new.share(new.negative))
    warning = _field_warning(old, new, judge)
    return entry | {"warning": warning and f"Field {name!r}: {warning}"}


def _field_warning(old: FieldProfile, new: FieldCounts, judge: Judge) -> str | None:
    before, after = np.array(old.shares), normalize(new.counts)
    if not (before.any() and after.any()):
        return None
    if warning := _unseen_warning(old, new, judge):
        return warning
    missing = new.share(new.missing)
    if judge.left(old.missing_range, missing, TOKEN_MOVE):
        return f"the share of missing values is {against(old.missing, missing)}. {missing_cause(old.missing, missing)}"
    if move := judge.largest_move(before, after, TOKEN_MOVE, slack=old.swing):
        cause = "Values may have been renamed or recoded, or their mix has changed."
        if new.numeric:
            cause = "Its unit or sign may have changed, as from whole units to cents."
        return f"the share of {_tokens(new, move)} is {against(move.before, move.after)}. {cause}"
    if old.negative is None or old.negative_range is None or new.negative is None:
        return None
    negative = new.share(new.negative)
    if judge.left(old.negative_range, negative, TOKEN_MOVE):
        figures = against(old.negative, negative)
        return f"the share of negative values is {figures}. Its sign may have been flipped or dropped."
    return None


def _unseen_warning(old: FieldProfile, new: FieldCounts, judge: Judge) -> str | None:
    before, after = np.array(old.shares), normalize(new.counts)
    unseen = new.share(new.unseen)
    lost = int((before - after).argmax())
    if after[lost] == 0 and before[lost] > unseen / 2:  # a value went as new ones came: twice the evidence
        judge = Judge(2 * judge.users_before, 2 * judge.users_after, judge.risk)
    if not judge.left((0.0, old.most_unseen), unseen, RATE_MOVE):
        return None
    warning = f"the share of values unknown to the model is {against(old.unseen, unseen)}"
    if new.names and after[lost] < before[lost] / 2:
        warning += f", and that of {new.names[lost]!r} is {against(before[lost], after[lost])}"
    return f"{warning}. A category may have been renamed or recoded, or new ones have appeared."


def _tokens(field: FieldCounts, move: Move) -> str:
    kind = "bin" if field.numeric else "value"
    if move.first == move.last:
        return f"the {kind} {field.names[move.last]!r}" if field.names else f"one {kind}"
    return f"its first {move.last + 1} of {len(field.counts)} tokens"
