"""OLD NAMES"""

from hotplate.programs.scan.bytecode import IN_PLACE

__all__ = ["IN_PLACE"]
