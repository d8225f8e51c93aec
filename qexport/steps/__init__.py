"""The parent's side of each stage: look in the cache, and send a job for whatever is not there."""
