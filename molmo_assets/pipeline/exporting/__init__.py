"""Valid episodes converted, published, mirrored and verified."""
