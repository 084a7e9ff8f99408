"""Decides which weights are on the device under a memory budget, and moves them there.

`plan`, `budget` and `planner` decide, from plain numbers. `manager` and `executor` read the state
and carry the decisions out. `backends` holds all that differs between kinds of device.
"""
