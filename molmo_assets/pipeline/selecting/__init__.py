"""What `select` chooses: by a filter, shard by shard, or by a quota over all shards."""
