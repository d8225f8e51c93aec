"""Each module here is one kind of sublayer, and a layer is a tuple of sublayers.

The parent process plans from their declarations and must stay free of torch. So a sublayer imports
torch only inside the methods that compute.
"""
