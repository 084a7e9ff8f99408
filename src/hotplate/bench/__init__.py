"""Measure hotplate beside its peers, each in a process of its own.

A suite is a module that `settings.SUITES` lists. Its `measure(job)` runs in a worker and yields
figures, its `run(runner)` starts the jobs and yields rows, and its `targets(rows, settings)`
judges them.
"""
