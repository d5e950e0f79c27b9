"""This provider runs models on this machine."""
