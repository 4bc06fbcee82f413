output: run
init_from: null
events:
  path: ../events.parquet
  user: card
  time: date
  fields:
    amount:
      type: amount
      per: null
    region:
      type: category
      per: null
    age:
      type: number
      per: null
  encoding: utf-8
  separator: null
  decimal: null
  time_format: null
  time_zone: null
  sheet: null
  skip_unreadable: false
  trim_decimals: true
  columns: null
  constant_user: null
  user_from_file_name: false
  join_continued_rows: false
  time_of_day: null
  id: null
  static_rows: false
  id_spelling: null
  join:
  - encoding: utf-8
    separator: null
    decimal: null
    time_format: null
    time_zone: null
    sheet: null
    skip_unreadable: false
    trim_decimals: true
    path: cards.parquet
    key: card
    column: null
    name: null
  tables: {}
labels:
  path: ../labels.parquet
  rule: null
  column: null
  table: null
  features: null
  task: null
  positive: null
  user: null
  cutoff: cutoff
  label: label
  split: split
  weight: null
  use_features: null
  ignore_features: []
  categorical_features: []
  split_by: null
  valid_share: 0.15
  test_share: 0.15
  valid_from: null
  test_from: null
  purge: true
  horizon: null
  delay: null
  negatives_per_positive: 50
  encoding: utf-8
  separator: null
  decimal: null
  time_format: null
  time_zone: null
  sheet: null
  skip_unreadable: false
  trim_decimals: true
tokenizer:
  num_bins: 4
  max_categories: 200000
  min_users: 3
  text_vocab_size: 1024
  text_slots: 8
  values: true
  gap: true
  calendar:
  - weekday
model:
  preset: tiny
  layout: event
  visit: null
  readout: anchor
  positions: rope
  context: 16
  num_layers: 1
  num_heads: null
  hidden_size: 8
  mlp_size: 16
  dropout: 0.0
  attention: auto
finetune:
  output_dir: null
  num_epochs: 3
  max_steps: 2
  per_device_batch_size: 2
  gradient_accumulation_steps: 1
  learning_rate: 0.0001
  lr_scheduler_type: cosine
  warmup_ratio: null
  weight_decay: 0.01
  max_grad_norm: 1.0
  precision: auto
  gradient_checkpointing: false
  parallelism: data
  logging_steps: 1
  eval_steps: 500
  early_stopping_patience: null
  save_steps: 500
  save_total_limit: 1
  resume_from_checkpoint: null
  dataloader_num_workers: 0
  report_to: []
  profile: false
  run_name: null
  seed: 42
  mode: frozen
  pretrained: null
  head_learning_rate: 0.00015
  head_first_steps: 2
  head_first_learning_rate: 0.006
  head:
    num_members: 2
    plr_size: 2
    plr_frequencies: 2
    cross_layers: 1
    cross_rank: 2
    deep_sizes:
    - 8
    mlp_size: 8
    dropout: 0.1
    feature_dropout: 0.4
  cross_l2: 0.0
  lora_rank: 64
  lora_dropout: 0.1
  summaries: false
  share_rows: true
distributed:
  enabled: false
  coordinator_address: null
  num_processes: null
  process_id: null
partitions:
  events: 1000000
  examples: 50000
cluster:
  address: null
