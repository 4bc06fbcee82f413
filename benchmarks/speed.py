"""Pre-training speed beside transformers' Trainer, on the card log: python benchmarks/speed.py DATA_DIR

Both sides run their whole training loop in this process, in turn, on the same rows, in fp32 and under the same malloc
settings. The baseline is a stock Llama of the same shape with sdpa and fused AdamW. It attends across packed users,
which is its fastest path. The last line is a JSON object of our speed over its speed.
"""

import argparse
import json
import pathlib
import statistics
import tempfile
import time
from typing import Any

import numpy as np
import torch
import transformers
from common import shipped_config
from step import matmul_peak

import jaxdomain as jd
from jaxdomain.batch import BOS, PAD, SEP
from jaxdomain.cli.process import keep_freed_memory

LENGTH = 512
SIZES = {"tiny": (8, 16), "24m": (2, 6)}  # rows in a batch, and steps


def step_seconds(ends: list[float]) -> float:
    """The median, after two steps of warming up."""
    return statistics.median(np.diff(ends[1:]))


def ours(
    tokenizer: jd.DomainTokenizer, rows: Any, config: jd.DomainTransformerConfig, preset: str
) -> tuple[float, float]:
    """Seconds for a step, and seconds until the first one has ended, which are mostly compiling."""
    (batch_size, steps), ends, start = SIZES[preset], [], time.perf_counter()
    settings = dict(per_device_batch_size=batch_size, gradient_accumulation_steps=1, logging_steps=1, precision="fp32")
    model, train = jd.DomainTransformerForCausalLM(config), jd.TrainConfig(max_steps=steps, **settings)
    jd.pretrain_domain_model(model, tokenizer, rows, train, callback=lambda _: ends.append(time.perf_counter()))
    return step_seconds(ends), ends[0] - start


def trainer(ids: np.ndarray, config: jd.DomainTransformerConfig, preset: str) -> float:
    (batch_size, steps), ends = SIZES[preset], []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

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
    return step_seconds(ends)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path)
    cards = shipped_config(parser.parse_args().data, "birmingham_cards")
    keep_freed_memory()
    log, peak = jd.read_events(cards.events.path, cards.events.to_schema()), matmul_peak()
    print(f"matmul peak: {peak / 1e9:.0f} GFLOP/s", flush=True)

    ratios, baseline_events = {}, {}
    for layout, preset in (("flat", "tiny"), ("flat", "24m"), ("event", "24m")):
        tokenizer = jd.DomainTokenizer.fit(log, log.schema, layout=layout)
        rows = jd.prepare_clm_dataset(log, tokenizer, LENGTH)
        ids = np.stack([row.tokens.input_ids[:, 0] for row in rows])
        config = jd.DomainTransformerConfig.from_preset(preset, vocab_size=tokenizer.vocab_size, context=LENGTH)
        positions = SIZES[preset][0] * LENGTH
        events = positions * np.mean(ids == SEP if layout == "flat" else ids > BOS)
        seconds, first = ours(tokenizer, rows, config, preset)
        share = positions * config.flops_per_position / seconds / peak
        print(
            f"{layout} {preset}, ours: {positions / seconds:,.0f} positions/s, {events / seconds:,.0f} events/s,",
            end=" ",
        )
        print(f"{share:.0%} of the matmul peak, {first:.0f} s to start and compile", flush=True)
        if layout == "flat":
            theirs = trainer(ids, config, preset)
            baseline_events[preset] = events / theirs
            print(f"{layout} {preset}, Trainer: {positions / theirs:,.0f} tokens/s, {events / theirs:,.0f} events/s")
        ratios[f"{layout}_{preset}"] = round(events / seconds / baseline_events[preset], 2)

    examples = jd.prepare_finetune_dataset(
        log, cards.labels.path, tokenizer, max_length=128, share_rows=True, summaries=False
    )
    shared = examples.rows(examples.indices("train"))
    count = len(shared.indices)
    print(
        f"fine-tuning at context 128: {count:,} examples share {len(shared):,} rows, {count / len(shared):.1f}x fewer"
    )
    print(json.dumps(ratios))


if __name__ == "__main__":
    main()
