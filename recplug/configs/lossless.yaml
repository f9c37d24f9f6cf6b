# A sharding config that rounds nothing, and sends each distinct bag once.
comm: {forward: fp32, backward: fp32}
dedup: true
