"""`ShardDataset`: roots give shards, the order picks samples from them, and spans read those."""
