"""Rewrites for a GPU. They make candidates, among which autotuning picks the fastest."""
