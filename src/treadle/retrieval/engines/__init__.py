"""Query and chat engines: a model's reply, written from what a search found."""
