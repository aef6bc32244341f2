"""From a file to a tensor."""

from mlcls.photos._preprocessing import Framed, Preprocessing
from mlcls.photos._reading import Photo, ReadPhoto

__all__ = ["Framed", "Photo", "Preprocessing", "ReadPhoto"]
