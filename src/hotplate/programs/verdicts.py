"""OLD NAMES"""

from hotplate.programs.interface import Rewrites

__all__ = ["Rewrites"]
