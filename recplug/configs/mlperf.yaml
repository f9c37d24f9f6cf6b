# The layers and bag sizes of MLPerf's DLRM-DCNv2, on made-up clicks. It is no MLPerf run, and its scores mean nothing.
# So that one small machine holds it, the tables are those of criteo_1tb cut to 400,000 rows at most: 1.7 GB in all,
# where the benchmark's have up to 40 million rows and take about 100 GB. The batch is an eighth of 65,536.
#   recplug bench mlperf --simulate-ranks 32
#   recplug train mlperf --set data.hash_rows=1000 --set data.samples=5000 --set train.batch_size=512
data:
  source: synthetic
  samples: 81920
  bag_sizes: [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
  hash_rows: [400000, 39043, 17289, 7420, 20263, 3, 7120, 1543, 63, 400000, 400000, 400000, 10, 2208, 11938, 155, 4,
              976, 14, 400000, 400000, 400000, 400000, 12972, 108, 36]
model:
  embedding_dim: 128
  dense_layers: [512, 256]
  over_layers: [1024, 1024, 512, 256]
  interaction: dcn
  cross_layers: 3
  cross_rank: 512
train:
  batch_size: 8192
  optimizer: {name: adagrad, lr: 0.005}
sharding:
  comm: {forward: mx8, backward: mx4}
  dedup: true
  optimizer: {name: rowwise_adagrad, lr: 0.005}
