"""The units in which a GPU reaches memory: a warp's accesses coalesce into whole sectors."""

WARP = 32  # threads
WHOLE_WARP = 0xFFFFFFFF  # the mask that names them all
SECTOR = 8  # float32 elements, or 32 bytes
