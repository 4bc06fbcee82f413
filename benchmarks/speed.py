"""Pre-training speed beside transformers' Trainer, on the card log: python benchmarks/speed.py DATA_DIR

Both sides run their whole training loop in this process, in fp32 and under the same malloc settings. They take turns
step by step, so that a machine whose speed drifts treats them alike. The baseline is a stock Llama of the same shape
with sdpa and fused AdamW, on the flat layout's rows. It attends across packed users, which is its fastest path. The
"event" row compares layouts, not trainers: Trainer has the flat one there too. The default recipe runs alone, since
Trainer has no such model. The last line is a JSON object of our speed over Trainer's, and of that recipe's events/s.
"""

import argparse
import functools
import json
import pathlib
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import transformers
from common import shipped_config

import jaxdomain as jd
from jaxdomain.batch import PAD
from jaxdomain.cli.process import keep_freed_memory
from jaxdomain.data import pack
from jaxdomain.hardware.costs import matmul_peak
from jaxdomain.workflows.inputs import RunTables

LENGTH = 512
SIZES = {"tiny": (8, 32), "24m": (2, 10)}  # rows in a batch, and steps
WARM_UP = 2  # steps
DEFAULT_STEPS = 100


Loop = Callable[[Callable[..., None]], None]
"""A training loop, which calls its argument after each step."""


def take_turns(first: Loop, second: Loop) -> np.ndarray:
    """Runs two loops of equally many steps, one step at a time. Returns the seconds of each, as [steps, 2]."""
    turns, moments = (threading.Semaphore(1), threading.Semaphore(0)), [time.perf_counter()]

    def play(side: int, loop: Loop) -> None:
        def hand_over(*_: object) -> None:
            moments.append(time.perf_counter())
            turns[1 - side].release()
            turns[side].acquire()

        turns[side].acquire()
        try:
            loop(hand_over)
        finally:
            turns[1 - side].release(1_000_000)  # whether this loop has ended or failed, the other waits no more

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(play, 1, second)
        play(0, first)
        other.result()
    return np.diff(moments).reshape(-1, 2)


def ours(tokenizer: jd.DomainTokenizer, rows: Any, preset: str, after_step: Callable[..., None]) -> None:
    batch_size, steps = SIZES[preset]
    settings = dict(per_device_batch_size=batch_size, gradient_accumulation_steps=1, logging_steps=1, precision="fp32")
    model = jd.DomainTransformerForCausalLM(shape_of(tokenizer, preset))
    train = jd.TrainConfig(max_steps=steps, **settings)
    jd.pretrain_domain_model(model, tokenizer, rows, train, callback=after_step)


def trainer(config: jd.DomainTransformerConfig, ids: np.ndarray, preset: str, after_step: Callable[..., None]) -> None:
    batch_size, steps = SIZES[preset]

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            after_step()

    shape = transformers.LlamaConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.mlp_size,
        num_hidden_layers=config.num_layers,
        num_attention_heads=config.num_heads,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model = transformers.AutoModelForCausalLM.from_config(shape, attn_implementation="sdpa")
    rows = [{"input_ids": row, "labels": row.masked_fill(row == PAD, -100)} for row in torch.tensor(ids).long()]
    with tempfile.TemporaryDirectory() as folder:
        settings = dict(max_steps=steps, per_device_train_batch_size=batch_size, weight_decay=0.01, use_cpu=True)
        quiet = dict(save_strategy="no", report_to="none", disable_tqdm=True)
        arguments = transformers.TrainingArguments(folder, optim="adamw_torch_fused", **settings, **quiet)
        run = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Clock()])
        run.remove_callback(transformers.PrinterCallback)
        run.train()


def default_recipe(config: jd.RunConfig) -> float:
    """Times the pre-training that `run` does on this config, with its objectives' targets, and returns its events/s."""
    inputs = RunTables.read(config)
    tokenizer = (corpus := inputs.corpus()).tokenizer
    model = jd.DomainTransformerForCausalLM(inputs.spec.transformer(tokenizer.vocab_size, tokenizer.field_slots))
    train = config.pretrain.replace(max_steps=DEFAULT_STEPS, logging_steps=DEFAULT_STEPS // 10)
    run = jd.pretrain_domain_model(model, tokenizer, pack(corpus, model.config.context), train)
    low, rate, high = np.quantile([record["events_per_second"] for record in run.history[WARM_UP:]], [0.25, 0.5, 0.75])
    print(f"default {config.model.preset}: {rate:,.0f} events/s (quartiles {low:,.0f} and {high:,.0f})", flush=True)
    return rate


def shape_of(tokenizer: jd.DomainTokenizer, preset: str) -> jd.DomainTransformerConfig:
    return jd.DomainTransformerConfig.from_preset(preset, vocab_size=tokenizer.vocab_size, context=LENGTH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path)
    cards = shipped_config(parser.parse_args().data, "birmingham_cards")
    keep_freed_memory()
    log = jd.read_events(cards.events.path, cards.events.to_schema())
    tokenizers = {layout: jd.DomainTokenizer.fit(log, log.schema, layout=layout) for layout in ("flat", "event")}
    rows = {layout: jd.prepare_clm_dataset(log, tokenizer, LENGTH) for layout, tokenizer in tokenizers.items()}
    events_in_row = {layout: packed.num_events / len(packed) for layout, packed in rows.items()}
    ids = np.stack([row.tokens.input_ids[:, 0] for row in rows["flat"]])

    ratios, peak = {}, matmul_peak()
    for layout, preset in (("flat", "tiny"), ("flat", "24m"), ("event", "24m")):
        seconds = take_turns(
            functools.partial(ours, tokenizers[layout], rows[layout], preset),
            functools.partial(trainer, shape_of(tokenizers["flat"], preset), ids, preset),
        )
        events = SIZES[preset][0] * np.array([events_in_row[layout], events_in_row["flat"]]) / seconds[WARM_UP:]
        positions = SIZES[preset][0] * LENGTH / np.median(seconds[WARM_UP:], axis=0)
        low, ratio, high = np.quantile(events[:, 0] / events[:, 1], [0.25, 0.5, 0.75])
        ratios[f"{layout}_{preset}"], peak = round(ratio, 2), max(peak, matmul_peak())
        share = positions[0] * shape_of(tokenizers[layout], preset).flops_per_position / peak
        print(f"{layout} {preset}: {ratio:.2f} times Trainer's events/s (quartiles {low:.2f} and {high:.2f})")
        for name, *figures in zip(("ours", "Trainer"), positions, np.median(events, axis=0), seconds[0], strict=True):
            print("  {}: {:,.0f} positions/s, {:,.0f} events/s, {:.0f} s to start and compile".format(name, *figures))
        print(f"  ours reaches {share:.0%} of the matmul peak, {peak / 1e9:.0f} GFLOP/s", flush=True)

    examples = jd.prepare_finetune_dataset(
        log, cards.labels.path, tokenizers["event"], max_length=128, share_rows=True, summaries=False
    )
    shared = examples.rows(examples.indices("train"))
    count = len(shared.indices)
    print(
        f"fine-tuning at context 128: {count:,} examples share {len(shared):,} rows, {count / len(shared):.1f}x fewer"
    )
    print(json.dumps(ratios | {"default_events_per_second": round(default_recipe(cards))}))


if __name__ == "__main__":
    main()
