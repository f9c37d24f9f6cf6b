# The sharding config with the fewest bytes. Measure its cost with `recplug compare` first.
comm: {forward: mx4, backward: mx4, group_size: 32}
dedup: true
