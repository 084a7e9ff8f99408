"""The project's own targets, and its growth and soak runs: `python -m benchmarks`.

It is `hotplate bench` with more suites, and with each table judged by `targets`. It is not in the
wheel. docs/internals/benchmarks.md describes it.
"""
