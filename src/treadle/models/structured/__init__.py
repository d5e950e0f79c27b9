"""A structured reply is an instance of a pydantic model, asked for and read here."""
