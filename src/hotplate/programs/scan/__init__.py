"""Describes Python values and all that their code can reach, or marks them as opaque.

A library's code is trusted to read only its arguments and attributes. Foreign code, which is all
other, is followed name by name. Whatever is not understood here is opaque: nothing that depends on
it may be frozen in a program or a graph.

`values` describes data and `code` follows functions and classes. Both write into `findings`.
"""

from hotplate.programs.scan.findings import ABSENT, OPAQUE, PASSIVE, is_opaque
from hotplate.programs.scan.values import Scan, finds_registered_code

__all__ = ["ABSENT", "OPAQUE", "PASSIVE", "Scan", "finds_registered_code", "is_opaque"]
