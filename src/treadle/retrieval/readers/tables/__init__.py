"""Tables of any kind of file: their cells, their headers, and the text that is written for them."""
