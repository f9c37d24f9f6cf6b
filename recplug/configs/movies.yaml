# Will a user like a movie? Reads a MovieTweetings or MovieLens folder:
#   recplug train movies --data FOLDER
data:
  source: ratings
model:
  embedding_dim: 32
  dense_layers: [64]
  over_layers: [64]
train:
  epochs: 1
  batch_size: 512
  optimizer: {name: adagrad, lr: 0.05}
  # At a constant rate the last few batches shift every prediction, and NE varies more between seeds.
  lr_schedule: linear
metrics:
  mode: fused
  window: 10000
  twa:
    liked: {tensor: label}
    predicted: {tensor: prediction}
    loss_on_likes: {tensor: loss, weight: label}
sharding:
  comm: {forward: mx4, backward: mx4, group_size: 32}
  optimizer: {name: rowwise_adagrad, lr: 0.05}
  tables:
    # The planner may replicate tables this small, and a replicated table sends no embeddings.
    "*": {sharding: table_wise}
