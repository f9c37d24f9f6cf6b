"""The first stage of a step: check the batch, dedup and bucketize it, and send its ids to the shards."""
