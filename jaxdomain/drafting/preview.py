"""`jaxdomain tokenize`: the first users' events, as they were parsed and as tokens."""

import json
from collections.abc import Iterator

import numpy as np

from jaxdomain.config.run import RunConfig
from jaxdomain.workflows.inputs import RunTables


def preview(config: RunConfig, num_users: int = 3, num_events: int = 10) -> Iterator[str]:
    """Lines that depend on the log's content alone, not on its file's name or format. Nothing is written."""
    inputs = RunTables.read(config)
    log = inputs.log
    tokenizer = inputs.fit_tokenizer()
    yield f"{log.num_events:,} events of {len(log.users):,} users, {tokenizer.vocab_size:,} tokens"
    for whole in log.shards():
        if whole.first_user >= num_users:
            break
        places = np.arange(len(whole.times)) - whole.offsets[whole.owners]
        shard = whole.filter((whole.first_user + whole.owners < num_users) & (places < num_events))
        histories = tokenizer.encode_shard(shard)
        for event, values in enumerate(shard.fields.iter_rows(named=True)):
            user = int(shard.owners[event])
            if is_first := event == shard.offsets[user]:
                count = whole.offsets[user + 1] - whole.offsets[user]
                yield f"\nuser {_quoted(log.users[shard.first_user + user])}: {count:,} events"
            time = shard.times[event].astype("datetime64[us]").item().isoformat(" ") + (" UTC" if log.zoned else "")
            yield "  ".join(["", time, *(f"{name}={_quoted(value)}" for name, value in values.items())])
            start = histories.starts[user] if is_first else histories.ends[event - 1]
            yield "    " + " ".join(tokenizer.decode(histories.tokens[start : histories.ends[event]]))


def _quoted(value: object) -> str:
    """Text in quotes, with control characters escaped, so that it cannot act on the terminal."""
    return json.dumps(value, ensure_ascii=False)
