# The recipe of Braithwaite et al., 2025 (arXiv 2507.23267), at 330m parameters. Put your own paths and columns in.
# The strength of the L2 penalty is ours. So are the batch sizes: they are meant for a v5e chip that holds all weights
# and recomputes no layer. `jaxdomain plan` gives the largest micro-batch for your chips.
output: runs/paper_330m
events:
  path: data/events.parquet
  user: user
  time: time
  fields:
    amount: amount
    description: text
labels:
  path: data/labels.parquet
  use_features: all
tokenizer:
  gap: false
  calendar: [month, day, weekday]
  text_vocab_size: 8192
model: {preset: 330m, layout: flat, positions: none}
pretrain:
  per_device_batch_size: 2
  gradient_accumulation_steps: 8
finetune:
  mode: lora
  lora_rank: 64
  lora_dropout: 0.1
  learning_rate: 1.0e-4
  head_learning_rate: 1.5e-4
  warmup_ratio: 0.05
  head_first_steps: 0
  summaries: false
  cross_l2: 1.0e-4
  per_device_batch_size: 2
  gradient_accumulation_steps: 8
  head:
    num_members: 1
    plr_size: 8
    plr_frequencies: 48
    cross_layers: 3
    cross_rank: 64
    deep_sizes: [1024, 512, 256, 128]
    mlp_size: 256
    feature_dropout: 0
