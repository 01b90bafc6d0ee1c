"""The pooling algorithms: `vector` has a lane for each channel, and `direct` takes the rest."""
