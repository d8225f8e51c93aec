# Ministral 3 3B's text model. docs/config.md explains every key.
#
# Tested on: a tiny random ministral3 model in Genie. Not on the real weights, and not on a device.

model:
  id: mistralai/Ministral-3-3B-Instruct-2512
  vision: false

quantizer:
  preset: w4a16-block

target:
  soc: SM8750
  context_length: 4096
  embedding: table

output: out/ministral-3-3b
