"""OLD NAMES"""

from hotplate.programs.scan.libraries import library_code, package_of, release_of

__all__ = ["library_code", "package_of", "release_of"]
