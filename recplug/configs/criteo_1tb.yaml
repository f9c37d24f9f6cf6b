# Criteo's 1TB click log, with the table sizes of the MLPerf DLRM benchmark (at most 40 million rows a table):
#   recplug plan criteo_1tb --world-size 16 --device cuda
data:
  source: criteo
  hash_rows: [39884406, 39043, 17289, 7420, 20263, 3, 7120, 1543, 63, 38532951, 2953546, 403346, 10, 2208, 11938, 155, 4,
              976, 14, 39979771, 25641295, 39664984, 585935, 12972, 108, 36]
model:
  embedding_dim: 128
  dense_layers: [512, 256]
  over_layers: [1024, 1024, 512, 256]
train:
  batch_size: 65536
  optimizer: {name: adagrad, lr: 0.005}
sharding:
  comm: {forward: mx4, backward: mx4}
  optimizer: {name: rowwise_adagrad, lr: 0.005}
  cluster: {memory_per_rank_gb: 80}
