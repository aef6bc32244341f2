"""From a file to a tensor."""

from mlcls.photos._opening import Photo
from mlcls.photos._preprocessing import Framed, Preprocessing
from mlcls.photos._reading import ReadPhoto

__all__ = ["Framed", "Photo", "Preprocessing", "ReadPhoto"]
