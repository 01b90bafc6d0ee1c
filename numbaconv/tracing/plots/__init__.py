"""A trace as pictures: of a whole block, of its steps between barriers, and of one warp."""
