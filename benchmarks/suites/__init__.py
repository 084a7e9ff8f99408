"""Suites that only the project needs, and what it adds to those of `hotplate.bench.suites`."""
