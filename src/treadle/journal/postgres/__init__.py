"""The journal in a Postgres schema."""
