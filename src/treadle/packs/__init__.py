"""A pack is a ready-made application. This package lists, installs, copies and loads them."""
