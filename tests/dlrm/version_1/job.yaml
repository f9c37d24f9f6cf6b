data: {source: criteo, hash_rows: 5}
model: {embedding_dim: 4, dense_layers: [], over_layers: [4]}
train: {epochs: 1, batch_size: 4, checkpoint_every: 10, optimizer: {name: sgd, lr: 0.1}}
