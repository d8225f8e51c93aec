"""The gated delta rule's constants, which its torch code and its lowering share."""

CHUNK_TOKENS = 128  # a prefill step rounds the state once for so many
L2_EPS = 1e-6  # under the root of a query's or a key's length
