# The sharding config to start from: the fewest bytes that held the accuracy budget in docs/accuracy.md.
comm: {forward: mx8, backward: mx4, group_size: 32}
dedup: true
