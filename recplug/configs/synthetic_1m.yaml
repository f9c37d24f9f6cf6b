# A million synthetic samples to train on, enough to tell a gap of 0.02% in NE:
#   recplug compare synthetic_1m --sharding balanced --seeds 24
data:
  source: synthetic
  samples: 1250000
model:
  embedding_dim: 32
  dense_layers: [64]
  over_layers: [64]
train:
  batch_size: 2048
  # At higher rates, here or for the tables, training is so chaotic that any rounding can move a seed's NE by tenths
  # of a percent.
  optimizer: {name: adagrad, lr: 0.01}
  lr_schedule: linear
sharding:
  optimizer: {name: rowwise_adagrad, lr: 0.02}
  tables:
    # The planner would replicate the small tables, which then would escape the format.
    "*": {sharding: table_wise}
