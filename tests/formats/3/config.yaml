output: run
events:
  path: events.parquet
  user: card
  time: date
  fields:
    amount:
      type: amount
    shop:
      type: text
    kind:
      type: category
    size:
      type: number
      per: kind
labels:
  path: labels.parquet
  use_features: all
tokenizer:
  num_bins: 4
  max_categories: 200000
  min_users: 3
  text_vocab_size: 280
  text_slots: 3
  values: true
  gap: true
  calendar:
  - weekday
model:
  num_layers: 1
  num_heads: 2
  hidden_size: 8
  mlp_size: 16
  context: 16
  dropout: 0.1
  visit: 7d
pretrain:
  per_device_batch_size: 4
  logging_steps: 1
  save_steps: 4
  eval_steps: 4
  max_steps: 2
  save_total_limit: 1
  objectives:
    contrastive: 1
finetune:
  per_device_batch_size: 4
  logging_steps: 1
  save_steps: 4
  eval_steps: 4
  max_steps: 4
  head_first_steps: 2
  head:
    num_members: 2
    plr_size: 2
    plr_frequencies: 2
    cross_rank: 2
    deep_sizes:
    - 8
    mlp_size: 8
  summaries: true
  mode: frozen
