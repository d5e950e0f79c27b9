"""Driving a run in this process: starting it, running its steps, and ending it."""
