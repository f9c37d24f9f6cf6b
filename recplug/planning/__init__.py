"""From a sharding config to a plan and a sharded model."""
