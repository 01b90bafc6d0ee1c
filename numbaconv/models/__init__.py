"""Ready-made networks."""

from numbaconv.models.simple import simple_cnn

__all__ = ["simple_cnn"]
