"""The second stage of a step: look the ids up in table-batched embeddings (TBEs). Start with tbe.py."""
