"""What every rank runs during `quorank train`."""

from .imports import import_lightning

import_lightning()
