comm: {forward: mx4, backward: mx4}
optimizer: {name: rowwise_adagrad, lr: 0.1}
tables:
  user: {sharding: column_wise}
  item: {sharding: table_wise, rank: 0}
  country: {sharding: data_parallel}
