"""`hotplate bench`: compare hotplate's options, and other tools, on one model.

`settings` declares the suites, and `suites/` has a module for each. The `harness` runs every
contender in a `worker` process of its own, where it may wait for its `turns`, and `results`
collects and prints the rows.
"""
