# The sharding config to start from. docs/performance.md has its measured cost.
comm: {forward: mx8, backward: mx4, group_size: 32}
dedup: true
