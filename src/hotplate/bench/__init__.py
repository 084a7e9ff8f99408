"""Measure hotplate beside its peers, each in a process of its own.

`suites/` has a module for each table. The modules here are what several of them share.
"""
