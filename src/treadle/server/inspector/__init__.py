"""The web page that shows runs, and the data behind it."""
