"""What a model has learned from, and the check that keeps those examples out of any verdict on it.

The record holds times, by hashed user id. An export holds no hashes either, since an id can be guessed.
"""

import base64
import dataclasses
import json
import logging
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import polars as pl
import safetensors.numpy

from jaxdomain import versions
from jaxdomain.config.durations import DAY, SECOND, microseconds
from jaxdomain.config.labels import LabelsConfig
from jaxdomain.config.tables import ROW_ORDER
from jaxdomain.errors import InputError
from jaxdomain.ingest.values import as_text, index_in, loosely
from jaxdomain.labels import NO_CUTOFF, Examples, Holdout
from jaxdomain.tables import EventLog, hash_ids
from jaxdomain.tables.events import without_strays

logger = logging.getLogger(__name__)

NEVER = int(np.iinfo(np.int64).min)
ALWAYS = NO_CUTOFF - 1

MIN_CLEAN = {"test": 20, "valid": 10}
"""A split that loses examples must keep this many, or half of its own, to be worth judging."""

_FEW_SEEN = 0.1
"""Had some users not been held out, a larger share than this of their examples would have been seen."""

TIMES_FILE = "seen.safetensors"
SUMMARY_FILE = "seen.json"
_PREFIXES = {"events": "", "trained": "trained_", "chosen": "chosen_"}


@dataclasses.dataclass(frozen=True)
class Sieve:
    """Tells whether some users all belong to a set, but hardly whether any one does: half of all others pass too.

    It is a Bloom filter with one hash, made so small that half of its bits are set.
    """

    bits: bytes = b"\0"

    @classmethod
    def of(cls, users: np.ndarray) -> Self:
        bits = np.zeros(8 * (1 + int(len(users) / np.log(2) / 8)), bool)
        bits[users % len(bits)] = True
        return cls(np.packbits(bits).tobytes())

    def passes(self, users: np.ndarray) -> np.ndarray:
        bits = np.unpackbits(np.frombuffer(self.bits, np.uint8)).astype(bool)
        return bits[users % len(bits)]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Reach:
    """How far into each user's time one kind of learning has looked. Times are in microseconds, and inclusive."""

    users: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint64))
    """uint64: hashed ids."""
    times: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64))
    """int64: the last moment seen of each user, or `NEVER`."""
    unnamed: int = NEVER
    """Where the hashes have been removed: the last moment seen of any user."""
    spared: Sieve = Sieve()
    """The users who were held out of that."""
    assumed: int = NEVER
    """Where no record was kept: the last moment that may have been seen of anyone."""

    @classmethod
    def of(cls, users: np.ndarray, times: np.ndarray) -> Self:
        """Keeps each user's latest time."""
        latest_first = np.argsort(times, kind="stable")[::-1]
        distinct, firsts = np.unique(users[latest_first], return_index=True)
        return cls(distinct, times[latest_first[firsts]])

    @property
    def latest(self) -> int:
        """The last moment that is known to have been seen of any user."""
        return int(self.times.max(initial=self.unnamed))

    def covers(self, users: np.ndarray, times: np.ndarray, is_vouched: bool) -> np.ndarray:
        """Which of these moments of these users have been seen, or cannot be shown not to have been."""
        order = np.argsort(self.users)
        places = np.append(order, -1)[self.users.searchsorted(users, sorter=order)]
        is_named = np.append(self.users, np.uint64(0))[places] == users
        is_seen = is_named & (times <= np.append(self.times, NEVER)[places])
        is_doubtful = times <= self.unnamed
        if not self.spared.passes(users[is_doubtful]).all():
            is_seen |= is_doubtful
        return is_seen if is_vouched else is_seen | (times <= self.assumed)

    def merge(self, *others: "Reach") -> "Reach":
        every = (self, *others)
        users = np.concatenate([each.users for each in every])
        times = np.concatenate([each.times for each in every])
        sieves = {each.spared for each in every if each.unnamed > NEVER}
        return dataclasses.replace(
            Reach.of(users, times),
            unnamed=max(each.unnamed for each in every),
            spared=sieves.pop() if len(sieves) == 1 else Sieve(),
            assumed=max(each.assumed for each in every),
        )

    def without_names(self, spared_before: int) -> "Reach":
        """Keeps only the latest time, and a sieve of the users who were seen no further than before `spared_before`."""
        if not len(self.users):
            return self
        spared = self.users[self.times < spared_before]
        if self.unnamed > NEVER:
            spared = spared[self.spared.passes(spared)]
        return Reach(unnamed=self.latest, spared=Sieve.of(spared), assumed=self.assumed)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Seen:
    """The record of what a model, and every model that it started from, has learned from."""

    events: Reach = Reach()
    """The time that pre-training and the tokenizer watched, whether or not a user had an event in it."""
    trained: Reach = Reach()
    """The time that the labels of train examples tell of."""
    chosen: Reach = Reach()
    """The time that the labels of valid examples tell of. They chose the step and the votes."""
    exhausted_log: int = NEVER
    """The end of a log that labels came after. Until a log goes on from there, a later cutoff asks nothing new."""
    is_partial: bool = False
    """Whether only the time of each user's last event was recorded, and nothing of the labels."""

    @classmethod
    def of_events(cls, log: EventLog, holdout: Holdout) -> Self:
        """The record of something that is fitted on all of a log that is not held out."""
        if log.schema.time == ROW_ORDER and log.end == (log.counts.max() - 1) * SECOND:
            ends = (log.counts.astype(np.int64) - 1) * SECOND  # each user has a clock of their own
        else:
            sample = dataclasses.replace(log, partitions=log.partitions[:1]) if log.shuffled else log
            ends = np.full(len(log.users), without_strays(sample).end)
        return cls(events=Reach.of(_hashed(log.users, log), np.minimum(holdout.limits - 1, ends)))

    @classmethod
    def of_labels(cls, log: EventLog, examples: Examples, config: LabelsConfig) -> Self:
        """The record of a fine-tuning on these examples."""
        users = _users_of(examples, log)
        has_cutoff = examples.cutoffs != NO_CUTOFF
        ends = np.where(has_cutoff, examples.cutoffs, log.end + 1) + max(microseconds(config.horizon) - 1, 0)
        is_train = examples.splits == "train"
        is_valid = examples.splits == "valid"
        # Users without an example are spared too, such as those whose examples `leave_out` has taken away.
        spared = Reach.of(_hashed(loosely(log.users), log), np.full(len(log.users), NEVER))
        return cls(
            trained=spared.merge(Reach.of(users, np.where(is_train, ends, NEVER))),
            chosen=spared.merge(Reach.of(users, np.where(is_valid, ends, NEVER))),
            exhausted_log=log.end if (examples.cutoffs[is_train] > log.end).any() else NEVER,
        )

    @classmethod
    def of_histories(cls, log: EventLog, examples: Examples) -> Self:
        """The record of training on the events that these examples see."""
        ends = np.full(len(log.users), NEVER + 1)
        in_log = examples.users >= 0
        np.maximum.at(ends, examples.users[in_log], examples.limits[in_log])
        return cls.of_events(log, Holdout(ends))

    def assuming(self, last_moment: int, has_head: bool) -> "Seen":
        """For weights that were trained without a record, on anything up to this moment."""
        events = dataclasses.replace(self.events, assumed=last_moment)
        chosen = dataclasses.replace(self.chosen, assumed=last_moment) if has_head else self.chosen
        return dataclasses.replace(self, events=events, chosen=chosen, is_partial=False)

    def merge(self, *others: "Seen") -> "Seen":
        """The record of a model that has learned from all that any of these has."""
        return Seen(
            self.events.merge(*(each.events for each in others)),
            self.trained.merge(*(each.trained for each in others)),
            self.chosen.merge(*(each.chosen for each in others)),
            max(each.exhausted_log for each in (self, *others)),
        )

    def without_events(self) -> "Seen":
        """The part of the record that is of labels."""
        return dataclasses.replace(self, events=Reach())

    def without_names(self) -> "Seen":
        """The record for an export, which says nothing of any one user."""
        if self.is_partial:  # it does not tell who was held out
            events = Reach(assumed=max(self.events.latest, self.events.assumed))
            return dataclasses.replace(self, events=events)
        return Seen(
            self.events.without_names(spared_before=self.events.latest),
            self.trained.without_names(spared_before=NEVER + 1),
            self.chosen.without_names(spared_before=NEVER + 1),
            self.exhausted_log,
        )

    def covers(self, log: EventLog, examples: Examples, *, is_vouched: bool = False) -> np.ndarray:
        """Which valid and test examples the model has seen the answer to, in its labels or in their future's events.

        `is_vouched` is the user's word that these examples are new, which counts only where no record was kept.
        """
        is_seen = np.zeros(len(examples), bool)
        is_test = examples.splits == "test"
        is_held = examples.splits != "train"

        has_events = is_held & (examples.users >= 0)
        owners, inverse = np.unique(examples.users[has_events], return_inverse=True)
        users = _hashed(log.users[owners], log)[inverse]
        asked_from = examples.asked_from[has_events]
        seen = self._completed(log, users, asked_from) if self.is_partial else self
        is_seen[has_events] = seen.events.covers(users, asked_from, is_vouched)
        if examples.split_time is not None:  # a split by time hides the test period of every user
            is_seen |= is_test & (examples.cutoffs <= seen.events.latest)

        users = _users_of(examples, log)
        cutoffs = np.where(examples.cutoffs == NO_CUTOFF, NEVER + 1, examples.cutoffs)  # such a label holds at any time
        if log.end <= seen.exhausted_log:
            cutoffs = np.minimum(cutoffs, log.end + 1)
        for labels, rows in ((seen.trained, is_held), (seen.chosen, is_test)):
            is_seen[rows] |= labels.covers(users[rows], cutoffs[rows], is_vouched)
        return is_seen

    def leave_out(
        self, log: EventLog, examples: Examples, model: str, remedy: str, *, is_vouched: bool = False
    ) -> Examples:
        """The examples without those that it `covers`, with a note of how many. Refuses if too few are left.

        Args:
            log: The log that the examples were read with.
            examples: Those of train are always kept.
            model: What to call the model in the message.
            remedy: The way out of a refusal, as a sentence.
            is_vouched: As in `covers`.
        """
        is_seen = self.covers(log, examples, is_vouched=is_vouched)
        notes = []
        for split, enough in MIN_CLEAN.items():
            in_split = examples.splits == split
            total = int(in_split.sum())
            num_seen = int(is_seen[in_split].sum())
            if not num_seen:
                continue
            count = f"{num_seen:,} of the {total:,} {split} examples"
            if total - num_seen < min(enough, total / 2):
                problem = f"For {count}, {model} {self._cause()}, which leaves too few to judge it on."
                raise InputError(f"{problem} {self._caveat()}{remedy}")
            notes.append(f"Left out {count}, since for them {model} {self._cause()}.")
            logger.warning(notes[-1])
        if not notes:
            return examples
        return dataclasses.replace(examples.take(~is_seen), notes=(*examples.notes, *notes))

    def files(self) -> dict[str, bytes]:
        """The files to store, by their names. Only `TIMES_FILE` has hashes."""
        summary: dict[str, Any] = {"exhausted_log": self.exhausted_log, "is_partial": self.is_partial}
        arrays: dict[str, np.ndarray] = {}
        for name, prefix in _PREFIXES.items():
            reach = getattr(self, name)
            spared = base64.b64encode(reach.spared.bits).decode()
            summary[name] = {"unnamed": reach.unnamed, "spared": spared, "assumed": reach.assumed}
            if len(reach.users):
                arrays |= {f"{prefix}users": reach.users, f"{prefix}times": reach.times}
        files = {SUMMARY_FILE: json.dumps(summary).encode()}
        return files | {TIMES_FILE: safetensors.numpy.save(arrays)} if arrays else files

    @classmethod
    def from_files(cls, files: Mapping[str, bytes], has_head: bool) -> "Seen":
        """Reads what `files` gave, in this release or an earlier one."""
        files = versions.upgrade_seen(files, has_head)
        arrays = safetensors.numpy.load(files[TIMES_FILE]) if TIMES_FILE in files else {}
        summary = json.loads(files[SUMMARY_FILE])
        reaches = {}
        for name, prefix in _PREFIXES.items():
            named: dict[str, Any] = {key: arrays[prefix + key] for key in ("users", "times") if prefix + key in arrays}
            spared = Sieve(base64.b64decode(summary[name].pop("spared")))
            reaches[name] = Reach(**named, **summary[name], spared=spared)
        return cls(**reaches, exhausted_log=summary["exhausted_log"], is_partial=summary["is_partial"])

    def _completed(self, log: EventLog, users: np.ndarray, asked_from: np.ndarray) -> "Seen":
        """Fills the gaps of a partial record, for a check of these users from these times on."""
        events = self.events
        chosen = self.chosen
        is_named = events.covers(users, np.full(len(users), NEVER + 1), is_vouched=True)
        could_be_seen = is_named & (asked_from <= events.latest)
        is_seen = events.covers(users, asked_from, is_vouched=True)
        if is_seen.sum() < _FEW_SEEN * could_be_seen.sum():
            return Seen(events)  # these are the users that the model held out
        if is_seen.any():
            # The silence after a last event was seen too. To keep those who fell silent would choose by the outcome.
            events = Reach(events.users, np.full(len(events.users), events.latest), assumed=events.assumed)
        if chosen.assumed > NEVER and log.end - DAY <= chosen.assumed:
            # This log holds nothing newer than the model's, so nothing shows that its labels are newer.
            chosen = Reach(assumed=ALWAYS)
        return Seen(events, chosen=chosen)

    def _cause(self) -> str:
        verb = "may have learned" if self._caveat() else "has learned"
        return f"{verb} from the label, or from events at or after the cutoff"

    def _caveat(self) -> str:
        reaches = (self.events, self.trained, self.chosen)
        if any(reach.assumed > NEVER for reach in reaches):
            return (
                "Its record of what it saw is not complete: it is from an earlier release, or was trained in PyTorch "
                "(`jaxdomain import --seen-until DATE` says how far). "
            )
        if any(reach.unnamed > NEVER for reach in reaches):
            return "An export records only until when it learned; the saved model that it came from knows of whom. "
        return ""


def _users_of(examples: Examples, log: EventLog) -> np.ndarray:
    """The hash of each example's user, whether or not the log has them, and however this table spells them."""
    ids = as_text(examples.ids)
    distinct = ids.unique()
    return _hashed(loosely(distinct), log)[index_in(ids, distinct)]


def _hashed(ids: pl.Series, log: EventLog) -> np.ndarray:
    """Lists of events that name no user are numbered from 0, and those numbers mean nothing in another log."""
    is_numbered = log.listed is not None and log.ids.to_list() == list(range(len(log.ids)))
    return hash_ids(f"list {log.fingerprint()} " + ids if is_numbered else ids)
