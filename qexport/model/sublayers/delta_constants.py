"""The gated delta rule's constants, which its torch code and its lowering share."""

CHUNK_TOKENS = 128  # prefill rounds the state to float16 once per chunk
L2_EPS = 1e-6  # queries and keys are divided by sqrt(sum(x^2) + L2_EPS)
