output: run
events:
  path: events.parquet
  user: card
  time: date
  fields:
    amount: amount
    kind: category
  id: id
labels:
  column: flag
tokenizer:
  num_bins: 4
  calendar:
  - weekday
model:
  num_layers: 1
  hidden_size: 8
  mlp_size: 16
  context: 16
  layout: event
pretrain:
  max_steps: 2
  per_device_batch_size: 2
  logging_steps: 1
  save_total_limit: 1
finetune:
  max_steps: 2
  head_first_steps: 8
  summaries: false
  per_device_batch_size: 2
  logging_steps: 1
  save_total_limit: 1
  head:
    num_members: 2
    plr_size: 2
    plr_frequencies: 2
    cross_rank: 2
    deep_sizes:
    - 8
    mlp_size: 8
