# An embedding model. A commented key shows its default, and docs/embeddings.md explains them.
# Relative paths start at this file's folder; `output` starts at the working directory.

model:
  id: $model
  # query_prefix: null     # as the model's files say; E5 needs "query: ", which its files lack
  # passage_prefix: null   # and "passage: "

quantizer:
  preset: $preset

evaluation:
  # prompts: null          # your queries, with or without passages
  data: builtin            # or your passages

target:
  soc: $soc
  qairt: "$qairt"
  # context_length: 1024   # the most tokens of a text, if the model allows that many

output: $output
