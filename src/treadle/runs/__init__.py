"""Stored runs, from any process: read, answer, cancel, fork, follow or host one."""
