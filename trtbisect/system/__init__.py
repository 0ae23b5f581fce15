"""Processes, other machines, memory and scratch storage."""
