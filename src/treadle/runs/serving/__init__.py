"""Driving the runs of a journal on behalf of others, as servers and workers do."""
