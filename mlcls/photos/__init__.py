"""From a file to a tensor."""

from mlcls.photos._opening import Photo
from mlcls.photos._preprocessing import Framed, Preprocessing
from mlcls.photos._reading import READING_VERSION, ReadPhoto

__all__ = ["READING_VERSION", "Framed", "Photo", "Preprocessing", "ReadPhoto"]
