# A mixture of experts: each token uses 8 of a layer's 32. docs/experts.md explains it.
#
# Tested on: the real weights, in Genie on the emulator. Not on a device.

model:
  id: ibm-granite/granite-3.1-1b-a400m-instruct

target:
  soc: SM8750

output: out/granite-3.1-1b-a400m
