# The job that `recplug train` runs when it is given none.
data:
  source: synthetic
  samples: 200000
model:
  embedding_dim: 32
  dense_layers: [64]
  over_layers: [64]
train:
  batch_size: 1024
  optimizer: {name: adagrad, lr: 0.05}
sharding:
  comm: {forward: mx4, backward: mx4}
  optimizer: {name: rowwise_adagrad, lr: 0.05}
