"""What pools and depthwise convolutions share: they treat each channel alone, in a lane of its own.

Their kernels see an array as *channel blocks* of `[pixel, channel]`. With channels innermost, a
channel block is an image, and is used in place. Otherwise it is a few vectors' worth of consecutive
planes, and the pixels that are needed are transposed into a buffer. `items.py` cuts the work up,
and `runs.py` is how a kernel reaches an item's pixels.
"""
