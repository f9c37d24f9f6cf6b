data: {source: ratings, path: movies}
model: {embedding_dim: 4, dense_layers: [], over_layers: [8]}
train:
  {epochs: 2, batch_size: 8, seed: 1, keep_checkpoints: 1, lr_schedule: linear, optimizer: {name: adam, lr: 0.02}}
metrics:
  window: 400
  twa: {loss_on_likes: {tensor: loss, weight: label}}
sharding:
  optimizer: {name: rowwise_adagrad, lr: 0.2}
  tables: {"*": {sharding: table_wise}}
