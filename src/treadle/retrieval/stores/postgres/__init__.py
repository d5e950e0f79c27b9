"""The Postgres store keeps an index in a database that many machines share."""
