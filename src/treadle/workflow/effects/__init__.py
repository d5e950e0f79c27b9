"""What a running step does to its run, each recorded once and replayed after a crash."""
