data: {source: ratings, path: movies}
model: {embedding_dim: 4, dense_layers: [], over_layers: [4]}
train: {epochs: 2, batch_size: 8, seed: 1, checkpoint_every: 10, lr_schedule: linear}
metrics:
  window: 400
  twa: {loss_on_likes: {tensor: loss, weight: label}}
sharding:
  comm: {forward: fp16}
  optimizer: {name: rowwise_adagrad, lr: 0.2}
  tables: {"*": {sharding: table_wise}}
