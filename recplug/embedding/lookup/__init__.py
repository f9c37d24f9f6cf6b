"""The second stage of a step: look the ids up in FBGEMM's table-batched embeddings (TBEs), and train those."""
