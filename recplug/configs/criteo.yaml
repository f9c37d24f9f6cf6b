# Will an ad be clicked? Reads a file in the format of Criteo's click logs:
#   recplug train criteo --data train.txt
data:
  source: criteo
  hash_rows: 100000
model:
  embedding_dim: 32
  dense_layers: [128]
  over_layers: [256, 64]
train:
  epochs: 1
  batch_size: 256
  optimizer: {name: adagrad, lr: 0.02}
sharding:
  comm: {forward: mx4, backward: mx4, group_size: 32}
  optimizer: {name: rowwise_adagrad, lr: 0.02}
