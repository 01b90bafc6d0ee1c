"""What `numbaconv train` is made of: data sets, the loop, and the files of a run."""
