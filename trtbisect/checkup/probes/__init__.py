"""Probes that load a GPU library. Each is a program of its own, since any of them may hang."""
