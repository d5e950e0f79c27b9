"""Query and chat engines have a model write a reply from what a search found."""
