# The demo, on a synthetic card log that `jaxdomain demo` generates.
output: "runs/demo"
events:
  path: "runs/demo/data/events.parquet"
  user: card
  time: time
  fields:
    amount: amount
    merchant: text
    kind: category
labels:
  path: "runs/demo/data/labels.parquet"
  use_features: [utilisation]
tokenizer: {text_vocab_size: 384, text_slots: 4}
model: {preset: tiny, context: 32}
pretrain: {max_steps: 150}
finetune: {max_steps: 120, eval_steps: 40}
